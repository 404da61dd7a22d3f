"""The whole config, and the checks that span its sections."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from contournode.config.rules import Handling, Origin, RuleConfig
from contournode.config.sections import (
    ContouringConfig,
    CorrectionsConfig,
    DestinationConfig,
    DicomWebKeys,
    DoseConfig,
    ListenerConfig,
    PacsConfig,
    SourceConfig,
    StorageConfig,
    WatchedFolderConfig,
    WebhookConfig,
    WorkerConfig,
)
from contournode.config.templates import Template, with_shipped
from contournode.config.values import LocalPath, Section, nearest
from contournode.config.web import WebConfig
from contournode.errors import ConfigError

RESULTS_FOLDER = "results"  # the destination that stands in when none is configured


@dataclass(frozen=True)
class Route:
    """What is to be done with a series."""

    rule: str | None
    skip: bool
    template: Template | None
    contouring: ContouringConfig
    destinations: tuple[str, ...]
    handling: Handling = field(default_factory=Handling)


class Config(Section):
    data_dir: LocalPath = Path("contournode-data")
    """The job log, images and results. Put it on a local disk: SQLite's WAL mode does not work on a network share."""
    listener: ListenerConfig = ListenerConfig()
    sources: tuple[SourceConfig, ...] = ()
    watched_folders: tuple[WatchedFolderConfig, ...] = ()
    destinations: tuple[DestinationConfig, ...] = ()
    pacs: tuple[PacsConfig, ...] = ()
    templates: Annotated[dict[str, Template], AfterValidator(with_shipped)] = Field(default_factory=dict)
    rules: tuple[RuleConfig, ...] = ()
    contouring: ContouringConfig = ContouringConfig()
    worker: WorkerConfig = WorkerConfig()
    storage: StorageConfig = StorageConfig()
    corrections: CorrectionsConfig = CorrectionsConfig()
    dose: DoseConfig = DoseConfig()
    web: WebConfig | None = None
    webhook: WebhookConfig | None = None

    @property
    def destination_names(self) -> tuple[str, ...]:
        return tuple(destination.name for destination in self.destinations) or (RESULTS_FOLDER,)

    @property
    def called_ae_titles(self) -> set[str]:
        """The titles that the listener answers to."""
        return {self.listener.ae_title, *(title for rule in self.rules for title in rule.called_ae_title or ())}

    def wants_seg(self, destination_names: Collection[str]) -> bool:
        return any("seg" in each.formats for each in self.destinations if each.name in destination_names)

    def template_named(self, name: str) -> Template:
        if name not in self.templates:
            raise ConfigError(f"There is no template called {name!r}; choose from {', '.join(self.templates)}.")
        return self.templates[name]

    def pacs_named(self, name: str) -> PacsConfig:
        """A DICOM or DICOMweb destination will do. The former sees the listener's title."""
        archives = [*self.pacs]
        for each in (each for each in self.destinations if not each.folder):
            place = DicomWebKeys.model_fields if each.url else ("ae_title", "host", "port", "tls")
            caller = {} if each.url else {"calling_ae_title": self.listener.ae_title}
            archives.append(PacsConfig.model_validate({key: getattr(each, key) for key in ("name", *place)} | caller))
        if found := next((each for each in archives if each.name == name), None):
            return found
        names = ", ".join(each.name for each in archives)
        remedy = f"choose from {names}" if names else "add it to the config file as [[pacs]]"
        raise ConfigError(f"There is no PACS called {name!r}; {remedy}.")

    def route_for(self, origin: Origin) -> Route:
        """The first rule that matches decides."""
        return self.route_of(next((rule for rule in self.rules if rule.matches(origin)), None))

    @property
    def protocols(self) -> list[str]:
        """Each that `[dose]` or a rule names."""
        return list(dict.fromkeys(filter(None, (self.dose.protocol, *(rule.protocol for rule in self.rules)))))

    def protocol_of(self, rule_name: str | None) -> str | None:
        return next((rule.protocol for rule in self.rules if rule.name == rule_name), None) or self.dose.protocol

    def adds_plans(self, rule_name: str | None) -> bool:
        return any(rule.add_plans for rule in self.rules if rule.name == rule_name)

    def route_of(self, rule: RuleConfig | None) -> Route:
        if rule is None:
            return Route(None, False, None, self.contouring, self.destination_names)
        return Route(
            rule.name,
            rule.skip,
            self.templates[rule.template] if rule.template else None,
            self.contouring.with_models_of(rule),
            tuple(dict.fromkeys(rule.destinations or self.destination_names)),
            rule,
        )

    @field_validator("rules", mode="before")
    @classmethod
    def _rules_named_after_their_place(cls, rules: Any) -> Any:
        if not isinstance(rules, list | tuple):
            return rules
        return [{"name": f"rule {n}", **keys} if isinstance(keys, dict) else keys for n, keys in enumerate(rules, 1)]

    @model_validator(mode="after")
    def _strangers_stay_out(self) -> Self:
        if not self.listener.is_loopback and not self.sources:
            raise ValueError(f"listening on {self.listener.host} needs a [[sources]] entry for each machine that sends")
        return self

    @model_validator(mode="after")
    def _cohorts_stay_out_of_the_queue(self) -> Self:
        if any(each.move_port and each.calling_ae_title in self.called_ae_titles for each in self.pacs):
            raise ValueError("a PACS would move past patients to the node itself, so choose another calling_ae_title")
        return self

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        for kind, names in {
            "destinations": list(self.destination_names),
            "pacs entries": [pacs.name for pacs in self.pacs],
            "rules": [rule.name for rule in self.rules],
            "watched folders": [watched.name for watched in self.watched_folders],
        }.items():
            if repeated := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"two {kind} are called {repeated[0]!r}, so give each its own name")
        return self

    @model_validator(mode="after")
    def _rules_can_be_followed(self) -> Self:
        senders = [source.ae_title for source in self.sources] + [watched.name for watched in self.watched_folders]
        for number, rule in enumerate(self.rules, 1):
            if rule.matches_everything and number < len(self.rules):
                raise ValueError(f"rules (entry {number}) matches every series, so move it below the other rules")
            if rule.template:
                _check_name(rule.template, self.templates, f"rules.template (entry {number})", "[templates.NAME]")
            for name in rule.destinations or ():
                _check_name(name, self.destination_names, f"rules.destinations (entry {number})", "[[destinations]]")
            # With no [[sources]], any AE title on loopback may send.
            for name in (rule.sender or ()) if self.sources else ():
                if not {"*", "?"} & set(name) and name.casefold() not in map(str.casefold, senders):
                    _check_name(name, senders, f"rules.sender (entry {number})", "[[sources]]")
        return self

    @model_validator(mode="after")
    def _nothing_is_read_back(self) -> Self:
        written = {"data_dir": self.data_dir}
        written |= {f"the destination {each.name!r}": each.folder for each in self.destinations if each.folder}
        for number, watched in enumerate(self.watched_folders, 1):
            others = {f"the watched folder {each.name!r}": each.folder for each in self.watched_folders}
            del others[f"the watched folder {watched.name!r}"]
            for what, folder in (written | others).items():
                if folder.resolve().is_relative_to(watched.folder.resolve()):
                    raise ValueError(
                        f"watched_folders.folder (entry {number}) holds {what}, so give each a folder of its own"
                    )
        return self


def _check_name(name: str, valid: Collection[str], key: str, section: str) -> None:
    if name not in valid:
        remedy = f"the nearest valid one is {nearest(name, valid)!r}, or add it as {section}"
        raise ValueError(f"{key} names {name!r}, which is unknown; {remedy}")
