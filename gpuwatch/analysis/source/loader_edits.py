"""Says where a DataLoader's settings are made, in the script or its framework, and writes the edit."""

from gpuwatch.analysis import words
from gpuwatch.analysis.recorded.process import Process
from gpuwatch.analysis.source import edits, syntax
from gpuwatch.analysis.source.frameworks import framework_of, settings_call
from gpuwatch.analysis.words import at
from gpuwatch.recording.facts import Loader

_SPAWNED = "Workers are spawned here"
_POSITIONS = {"num_workers": 5, "pin_memory": 7}


def setting(process: Process, name: str) -> str:
    return framework_of(process).loader_prefix + name


def change_loader(process: Process, loader: Loader, **values: object) -> tuple[str, list[edits.Edit]]:
    """Returns a phrase that says where to set these values, and the edits that set them."""
    named = {setting(process, name): value for name, value in values.items()}
    what = words.listing(f"`{name}={value}`" for name, value in named.items())
    if framework_of(process).loader_prefix:
        call, owner = settings_call(process), "the TrainingArguments"
    else:
        call, owner = syntax.call_at(process, loader.stack, "DataLoader"), "the DataLoader"
    text, changes = f"{what} to {owner}{at(syntax.place(call))}", edits.set_keywords(call, _POSITIONS, **named)
    if loader.workers or not loader.spawns or "num_workers" not in values:
        return text, changes
    if process.info.notebook:
        return f"{text}. {_SPAWNED}, so the dataset's class must be in a .py file that you import", changes
    if guard := _main_guard(process, loader):
        text += f'. {_SPAWNED} and import the script again, so it also needs an `if __name__ == "__main__":` guard'
    return text, changes + guard if changes else []


def _main_guard(process: Process, loader: Loader) -> list[edits.Edit]:
    frames = process.stacks.user_frames(loader.loop_stack)
    top = next((frame for frame in frames if frame.function == "<module>" and frame.file.endswith(".py")), None)
    start = syntax.statement_at(process, top) if top else None
    return edits.guard_main(start) if start else []
