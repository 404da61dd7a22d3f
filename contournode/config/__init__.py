"""The config file: its keys, their defaults, and its mistakes put into words."""

from contournode.config.loading import load_config
from contournode.config.root import RESULTS_FOLDER, Config, Route
from contournode.config.rules import Origin, RuleConfig
from contournode.config.sections import (
    ContouringConfig,
    CorrectionsConfig,
    DestinationConfig,
    DestinationTls,
    DicomWebKeys,
    ListenerConfig,
    ListenerTls,
    PacsConfig,
    SourceConfig,
    StorageConfig,
    WatchedFolderConfig,
    WebhookConfig,
)
from contournode.config.web import LdapConfig, WebConfig

__all__ = [
    "RESULTS_FOLDER",
    "Config",
    "ContouringConfig",
    "CorrectionsConfig",
    "DestinationConfig",
    "DestinationTls",
    "DicomWebKeys",
    "LdapConfig",
    "ListenerConfig",
    "ListenerTls",
    "Origin",
    "PacsConfig",
    "Route",
    "RuleConfig",
    "SourceConfig",
    "StorageConfig",
    "WatchedFolderConfig",
    "WebConfig",
    "WebhookConfig",
    "load_config",
]
