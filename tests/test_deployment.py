"""What can be tested of docker/ and deploy/ with neither a Docker engine nor systemd running."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.needs import debian_tool
from tests.service.peers import associate, series, store, wait_for
from tests.service.rigs import NodeProcess

ROOT, SCRIPTS = Path(__file__).parents[1], Path(sys.executable).parent


@pytest.mark.slow
def test_the_health_check_passes_only_for_a_node_that_can_work(tmp_path):
    node = NodeProcess(tmp_path, listener="max_associations = 1")

    def health():
        environment = {**os.environ, "PATH": str(SCRIPTS), "CONTOURNODE_CONFIG": str(node.config_file)}
        command = [sys.executable, ROOT / "docker" / "healthcheck.py"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        return done.returncode, done.stderr.strip()

    assert health() == (1, "The node is not running.")
    with node:
        wait_for(lambda: node.data.running_node().worker == "ready")
        assert health() == (0, "")
        association = associate(node.port)
        assert store(association, series()[:1]) == [0]  # one that has sent nothing would soon give way
        assert not associate(node.port).is_established
        wait_for(lambda: node.data.running_node().problems)
        assert health() == (1, "The node needs attention: senders are turned away, since every association is in use.")
        association.release()
        node.configure("[storage]\nmin_free_mb = 1_000_000_000")
        assert health() == (1, "The disk is full.")


@pytest.mark.parametrize("name", ["contournode.service", "contournode-nvidia.service"])
def test_systemd_understands_every_line_of_a_unit(tmp_path, name):
    text = (ROOT / "deploy" / name).read_text()
    unit = tmp_path / name
    unit.write_text(text.replace("/opt/contournode/bin", str(SCRIPTS)).replace("/nvidia-modprobe", "/true"))
    done = subprocess.run([debian_tool("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0
    assert unit.name not in done.stderr  # a key that it does not know is only a warning
    assert ("DevicePolicy" in text) != ("nvidia-modprobe" in text)  # the policy forbids making device files
