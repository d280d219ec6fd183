"""The parts of the module map's table that a template would render slowly or obscurely."""

from markupsafe import Markup

from gpuwatch.analysis.diagnosis import Cell, ModuleMap, ModuleRow

_ROWS_OPEN_AT_FIRST = 30


def open_depth(rows: list[ModuleRow]) -> int:
    """The deepest level that shows at first."""
    depths = sorted(row.depth for row in rows)
    return depths[-1] if len(rows) <= _ROWS_OPEN_AT_FIRST else max(1, depths[_ROWS_OPEN_AT_FIRST] - 1)


def used_columns(module_map: ModuleMap) -> set[str]:
    if module_map.omitted:  # the calls could be in the rows left out
        return set(module_map.columns)
    return {column for row in module_map.rows for column, cell in row.cells.items() if cell.calls}


def cells(row: ModuleRow, columns: list[str]) -> Markup:
    """A large map has 25,000 of them. They hold only numbers, so nothing needs escaping."""
    return Markup("".join(_cell(row.cells.get(column)) for column in columns))


def _cell(cell: Cell | None) -> str:
    if cell is None or not cell.calls:
        return "<td>&ndash;</td>"
    shape = "" if cell.shape is None else f" <span>({', '.join(f'{length:d}' for length in cell.shape)})</span>"
    if not cell.outside_wrapper:
        return f'<td class="ran">{cell.calls:,}{shape}</td>'
    how_many = "all" if cell.outside_wrapper == cell.calls else f"{cell.outside_wrapper:,}"
    return f'<td class="outside">{cell.calls:,}{shape} <b>{how_many} outside the wrapper</b></td>'
