"""Tiny training scripts for real frameworks. With --timed, their data is slow and their kernels take time."""

ROWS = """
TIMED, kernel = "--timed" in sys.argv, float
if TIMED:
    from support.kernels import kernel
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 240 if TIMED else 64
    def __getitem__(self, index):
        time.sleep(0.02 * TIMED)
        return {"input_ids": torch.arange(8) + index % 20, "labels": index % 2}
"""


BERT = """
from transformers import BertConfig, BertForSequenceClassification
config = BertConfig(vocab_size=32, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=8)
model = BertForSequenceClassification(config)
"""


TRAINER = (
    ROWS
    + BERT
    + """
from transformers import Trainer, TrainingArguments
class Custom(Trainer):
    def compute_loss(self, model, inputs, **options):
        kernel(0.05)
        return (model.module if "--unwrap" in sys.argv else model)(**inputs).loss
settings = TrainingArguments("checkpoints", per_device_train_batch_size=4, num_train_epochs=1, disable_tqdm=True)
Custom(model, settings, train_dataset=Rows()).train()
"""
)


LIGHTNING = (
    ROWS
    + """
import lightning
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(32, 8), mlp()
    def training_step(self, batch, index):
        kernel(0.05)
        return self.body(self.embed(batch["input_ids"])).mean()
    def configure_optimizers(self):
        return sgd(self)
trainer = lightning.Trainer(devices=1, max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(Net(), DataLoader(Rows(), 4))
"""
)
