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


LARGE_BATCHES = """
from support.kernels import kernel
images = torch.zeros(40 << 20)
class Net(nn.Linear):
    def forward(self, images):
        kernel(0.02)
        return {"loss": super().forward(images[:4]).sum()}
def collate(_):
    return {"images": images.view(-1)}
"""
LOOPS = {
    "accelerator_config=": """
from transformers import Trainer, TrainingArguments
settings = TrainingArguments("out", max_steps=70, dataloader_pin_memory=False, disable_tqdm=True, save_strategy="no")
Trainer(Net(4, 4), settings, train_dataset=range(1000), data_collator=collate).train()
""",
    "DataLoaderConfiguration(": """
from accelerate import Accelerator
net = Net(4, 4)
net, optimizer, loader = Accelerator().prepare(net, sgd(net), DataLoader(range(70), collate_fn=collate))
for batch in loader:
    learn(optimizer, net(**batch)["loss"])
""",
}


@pytest.mark.parametrize("setting", LOOPS)
def test_a_copy_that_the_framework_makes_is_fixed_by_its_own_setting(lab, setting):
    finding = lab.run(LARGE_BATCHES + LOOPS[setting], gpus=1).only("slow-copy", says=["pin_memory=True", setting])
    assert "copy with `non_blocking" not in finding.fix
