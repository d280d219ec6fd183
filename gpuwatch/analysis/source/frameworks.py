"""The frameworks that can own the training loop, each with the advice that is particular to it."""

from typing import NamedTuple

from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.recorded.stacks import module_of
from gpuwatch.analysis.source import syntax
from gpuwatch.recording.facts import Frame


class Framework(NamedTuple):
    """The defaults are for a loop in plain PyTorch."""

    modules: tuple[str, ...] = ()  # a stack in one of these shows that it is in use
    settings_calls: tuple[str, ...] = ()  # where the user configures it
    loader_prefix: str = ""  # if DataLoader's settings are made in that call, their names start with this
    gpu_count_setting: str = ""
    batch_size: str = "the batch size"
    save_setting: str = ""
    compile: str = 'torch.compile(model, mode="reduce-overhead")'
    copy_without_blocking: str = "copy with `non_blocking=True`"
    is_always_distributed: bool = False
    use_gpus: str = ""
    use_gpus_in_notebook: str = (
        "Put the training in a function and call `accelerate.notebook_launcher(train, num_processes={gpus})`."
    )
    move_to_gpu: str = (
        'Move it with `model.to("cuda")`, and each batch with `batch = batch.to("cuda")`: '
        "a tensor's `.to()` returns a copy and changes nothing in place."
    )
    sync_gradients: str = "Wrap the model in `DistributedDataParallel`, and call the wrapper."
    split_data: str = (
        "Give the DataLoader `sampler=DistributedSampler(dataset)` in place of `shuffle`, "
        "and call `sampler.set_epoch(epoch)` before each epoch."
    )


_TORCHRUN = "Start the script with `torchrun --nproc-per-node {gpus}`"
PLAIN = Framework(
    use_gpus_in_notebook="Wrap the model with `model = nn.DataParallel(model)`, call that, and grow the batch to match."
)
TRAINER = Framework(
    modules=("transformers.trainer",),
    settings_calls=("TrainingArguments",),
    loader_prefix="dataloader_",
    batch_size="`per_device_train_batch_size`",
    save_setting=' (`save_strategy="steps"` with `save_steps`, or `save_strategy="epoch"`)',
    compile="torch_compile=True",
    copy_without_blocking='pass `accelerator_config={"non_blocking": True}` to the TrainingArguments',
    use_gpus=f"{_TORCHRUN}.",
    move_to_gpu="Remove `use_cpu=True` (or `no_cuda=True`) from the TrainingArguments.",
)
LIGHTNING = Framework(
    modules=("lightning", "pytorch_lightning", "lightning_fabric"),
    settings_calls=("Trainer", "Fabric"),
    gpu_count_setting="devices",
    copy_without_blocking="let Lightning move the batch, which it does without blocking",
    save_setting=" (`ModelCheckpoint(every_n_train_steps=...)`)",
    use_gpus='Pass `devices={gpus}, strategy="ddp"` to Lightning\'s Trainer.',
    use_gpus_in_notebook='Pass `devices={gpus}, strategy="ddp_notebook"` to Lightning\'s Trainer.',
    move_to_gpu='Pass `accelerator="gpu"` to Lightning\'s Trainer.',
    split_data="Leave Lightning's `use_distributed_sampler=True`, or give the DataLoader a `DistributedSampler`.",
)
ACCELERATE = Framework(
    modules=("accelerate.accelerator", "accelerate.optimizer", "accelerate.data_loader"),
    settings_calls=("Accelerator",),
    copy_without_blocking="pass `dataloader_config=DataLoaderConfiguration(non_blocking=True)` to the Accelerator",
    is_always_distributed=True,
    use_gpus="Start the script with `accelerate launch --multi_gpu --num_processes {gpus}`.",
    move_to_gpu="Pass the model through `accelerator.prepare()`, and do not ask for `cpu=True`.",
    sync_gradients="Pass the model through `accelerator.prepare()`, and use what it returns.",
    split_data="Pass the DataLoader through `accelerator.prepare()`, which does the work of a DistributedSampler.",
)


def framework_of(process: Process) -> Framework:
    modules = {module_of(frame) for frame in process.facts.all(Frame) if not frame.user}
    modules |= {module.partition(".")[0] for module in modules}
    return next((each for each in (TRAINER, LIGHTNING, ACCELERATE) if modules.intersection(each.modules)), PLAIN)


def settings_call(process: Process) -> syntax.SourceNode | None:
    calls = syntax.calls_to(process, *framework_of(process).settings_calls)
    return calls[0] if len(calls) == 1 else None


def how_to_use_gpus(process: Process, gpus: int) -> str:
    """How this script gets one replica on each of that many GPUs."""
    framework, launch = framework_of(process), _TORCHRUN.format(gpus=gpus)
    if advice := framework.use_gpus_in_notebook if process.info.notebook else framework.use_gpus:
        return advice.format(gpus=gpus)
    if process.process_group:
        return f"{launch}."
    quick = "Or use `model = nn.DataParallel(model)`, which takes one line but is slower."
    if process.events.of("no-grad") and not process.events.of("step", "forward"):
        return f"{launch}, and give each process its own GPU and its own share of the inputs. {quick}"
    return f"{launch}, and wrap the model in `DistributedDataParallel`. {quick}"
