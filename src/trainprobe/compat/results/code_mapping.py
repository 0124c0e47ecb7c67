"""`msprobe code_mapping`: each dumped kernel's call stack, from MindSpore's IR."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from trainprobe.compat.results.reports import Report, free_stamp
from trainprobe.formats.mindspore.dumped import (
    PARAMETER,
    Dumped,
    find_nodes,
    flat_name,
    kernel_counts,
    parse_file_name,
)
from trainprobe.formats.mindspore.folders import (
    STATISTICS,
    earlier_ir_files,
    find_kernel_dump,
    ir_file,
    tensor_files,
)
from trainprobe.formats.mindspore.ir import Ir, Node, read_ir
from trainprobe.formats.mindspore.shared_code import later_uses
from trainprobe.formats.mindspore.statistics import read_statistics
from trainprobe.formats.text import read_text
from trainprobe.report.tables import as_text
from trainprobe.schema.errors import TrainprobeError
from trainprobe.store.atomic import write_text

_ADDED = ["Code Stack", "Scope Name"]


def map_code(ir_path: Path, data: Path, output: Path) -> Report:
    ir = read_ir(ir_path)
    if not any(node.name for node in ir.nodes):
        raise TrainprobeError(
            f"{ir_path} names no kernel. Give the dump's graphs/ms_output_trace_code_graph_N.ir, "
            "or a file that MS_DEV_SAVE_GRAPHS=1 has saved."
        )
    folders = _folders(data)
    # Another graph's kernels have the same names, and other lines.
    own = [f for f in folders if (path := ir_file(f)) and path.samefile(ir_path)] or folders
    if len({f.parent.name for f in own}) > 1:
        raise TrainprobeError(
            f"{data} holds the kernels of several graphs, and an IR file describes one. "
            f"Give that graph's folder, such as {own[0].parent}."
        )
    taken, report = kernel_counts(map(read_ir, earlier_ir_files(ir_path))), Report()
    rows, found, tables = list[list[str]](), Counter[bool](), list[list[list[str]]]()
    for folder in own:
        tensors = tensor_files(folder)
        nodes = _nodes(tensors, ir, taken)
        for tensor in tensors:
            if tensor.file and (data.is_dir() or tensor.file.name == data.name):
                cells = _cells(nodes.get(flat_name(tensor.kernel)))
                rows.append([as_text(str(tensor.file)), *cells])
                found[bool(cells[0])] += tensor.operator != PARAMETER
        if (table := folder / STATISTICS).is_file() and (data.is_dir() or data.name == STATISTICS):
            tables.append(_with_stacks(table, ir, taken, found))
    for table_rows in [[["File Path", *_ADDED], *rows]] * bool(rows) + tables:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(table_rows)
        path = output / f"code_mapping_{free_stamp(output)}.csv"
        report.files.append(write_text(path, text.getvalue()))
    report.lines.append(f"{found[True]:,} of {found.total():,} kernel tensors have a source line.")
    if later_uses([node for node in ir.nodes if node.is_kernel and not node.forward_identity]):
        report.notes.append(
            "the IR gives all uses of a function such as `+` the stack of its first"
        )
    if len(own) < len(folders):
        report.notes.append("the kernels of other graphs than this IR's are left out")
    return report


def _folders(data: Path) -> list[Path]:
    if data.is_file() and parse_file_name(data, data.name):
        return [data.resolve().parent]
    if dump := find_kernel_dump(data):
        return [f for steps in dump.by_rank.values() for n in sorted(steps) for f in steps[n]]
    problem = "holds no kernel dump" if data.exists() else "does not exist"
    raise TrainprobeError(
        f"{data} {problem}. Give a .npy file, a {STATISTICS} or a folder of them."
    )


def _nodes(tensors: Iterable[Dumped], ir: Ir, taken: Counter[str]) -> dict[str, Node]:
    return find_nodes({flat_name(tensor.kernel) for tensor in tensors}, ir, taken)


def _cells(node: Node | None) -> list[str]:
    cells = ["\n".join(node.comments) * bool(node.frames), node.name] if node else ["", ""]
    return list(map(as_text, cells))


def _with_stacks(path: Path, ir: Ir, taken: Counter[str], found: Counter[bool]) -> list[list[str]]:
    """A copy: the dump itself is never changed."""
    nodes = _nodes(read_statistics(path)[0], ir, taken)
    header, *rows = filter(None, csv.reader(io.StringIO(read_text(path, 1 << 31))))
    if "Op Name" not in header:
        raise TrainprobeError(f"{path} was saved in another form. Use it as MindSpore wrote it.")
    column, table = header.index("Op Name"), [header + _ADDED]
    for row in rows:
        row = (row + [""] * len(header))[: len(header)]
        table.append(row + _cells(nodes.get(flat_name(row[column]))))
        found[bool(table[-1][-2])] += 1
    return table
