"""The five questions that gpuwatch began with, each a script with one fault, and the change that fixes it."""

from pathlib import Path
from typing import NamedTuple


class Demo(NamedTuple):
    summary: str
    script: str
    gpus: int
    broken: str  # the fix replaces this text
    fixed: str

    def source(self, fixed: bool = False) -> str:
        text = (Path(__file__).parent / "scripts" / self.script).read_text(encoding="utf-8")
        return text.replace(self.broken, self.fixed) if fixed else text


DEMOS = {
    "wrapper-bypassed": Demo(
        "A VAE is trained through model.module.encode() and decode().",
        "train_vae.py",
        2,
        "    code = model.module.encode(images)\n    restored = model.module.decode(code)\n",
        "    restored = model(images)\n",
    ),
    "wrapper-discarded": Demo(
        "Two encoders are wrapped in DataParallel, and the wrappers are dropped.",
        "train_encoders.py",
        2,
        "    nn.DataParallel(image_encoder).cuda()\n    nn.DataParallel(text_encoder).cuda()\n",
        "    image_encoder = nn.DataParallel(image_encoder).cuda()\n"
        "    text_encoder = nn.DataParallel(text_encoder).cuda()\n",
    ),
    "wrapper-unused": Demo(
        "A model holds a DataParallel, but forward() calls the layers directly.",
        "train_locator.py",
        2,
        "return self.head(self.conv(clips).flatten(1))",
        "return self.network(clips)",
    ),
    "unregistered-tensor": Demo(
        "A filter bank is a plain attribute, so the second replica crashes.",
        "train_filters.py",
        2,
        "self.basis = waves.cuda()",
        'self.register_buffer("basis", waves)',
    ),
    "split-mismatch": Demo(
        "Text is (words, batch), so DataParallel splits the sentences and not the batch.",
        "train_text.py",
        4,
        "nn.DataParallel(TextCnn().cuda())",
        "nn.DataParallel(TextCnn().cuda(), dim=1)",
    ),
}
