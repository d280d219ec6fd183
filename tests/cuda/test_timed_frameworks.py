"""Real frameworks that wait for their data, and the diffs that cure them."""

import pytest

from support.frameworks import LIGHTNING, TRAINER
from support.machine import Machine

pytestmark = pytest.mark.realtime


def test_trainer_starved_of_input(lab):
    options = {"gpus": 1, "machine": Machine(cores=8)}
    finding = lab.run(TRAINER, "--timed", **options).only("input-starved", ".train()", ["dataloader_num_workers="])
    assert lab.run(lab.apply(finding.diff), "--timed", **options).is_healthy()


def test_lightning_starved_of_input(lab):
    options = {"gpus": 1, "machine": Machine(cores=8)}
    finding = lab.run(LIGHTNING, "--timed", **options).only("input-starved", "trainer.fit(", ["`num_workers="])
    assert lab.run(lab.apply(finding.diff), "--timed", **options).is_healthy()
