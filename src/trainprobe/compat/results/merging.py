"""msprobe's `merge_result`: chosen calls' metrics, with the ranks side by side."""

import re
from contextlib import suppress
from pathlib import Path

from trainprobe.compat.config_section import read_section
from trainprobe.compat.results.items import ABSENT, STATISTICS, TENSOR
from trainprobe.compat.results.reports import Report, free_stamp
from trainprobe.compat.results.table import METRICS, NAME, VERDICT
from trainprobe.formats.tables import folded, read_records
from trainprobe.report.workbooks import PLAIN, ColouredRow, write_xlsx
from trainprobe.schema.errors import TrainprobeError

_FORM = "Write `api: [Distributed.all_reduce]`, and optionally `compare_index: [Max diff]`."
_RESULT = re.compile(r"compare_result_rank(\d{1,7})(?:[_-].*)?\.(?:xlsx|csv)", re.IGNORECASE)
_Row = dict[str, str]


def merge_results(folder: Path, config: Path, output: Path) -> Report:
    settings = read_section(config, ("api", "compare_index"), _FORM)
    if not (prefixes := settings.texts("api")):
        settings.refuse("api", f"give a list of names. {_FORM}")
    report, starts = Report(), tuple(prefix.casefold() for prefix in prefixes)
    ranks: dict[int, dict[str, _Row]] = {}
    remarks: dict[str, None] = {}
    for rank, path in _newest_results(folder, report.notes).items():
        ranks[rank] = {}
        for number, row in enumerate(read_records(path, NAME)):
            if number == 0 and (remark := row.get(folded(VERDICT))):
                remarks[remark.partition(". ")[0].rstrip(".")] = None
            if (name := row[folded(NAME)]).casefold().startswith(starts):
                ranks[rank][name] = row
    names = list(dict.fromkeys(name for rows in ranks.values() for name in rows))
    idle = [x for x in prefixes if not any(n.casefold().startswith(x.casefold()) for n in names)]
    if not names:
        raise TrainprobeError(
            f"{config}: no row in {folder} begins with {idle[0]!r}. "
            f"Give the start of a name in the column {NAME}."
        )
    report.notes += [f"no row begins with {prefix!r}" for prefix in idle]
    header = [NAME, *(f"rank{rank}" for rank in ranks)]
    book: dict[str, tuple[list[str], list[ColouredRow]]] = {}
    for metric in _metrics(ranks, settings.texts("compare_index"), folder, config):
        key = folded(metric)
        cells = ([n, *(_cell(r.get(n, {}).get(key)) for r in ranks.values())] for n in names)
        book[metric] = header, [(row, PLAIN) for row in cells]
    if remarks:
        book["trainprobe"] = [VERDICT], [([remark], PLAIN) for remark in remarks]
    report.lines = list(remarks)
    report.files = [output / f"multi_ranks_compare_merge_{free_stamp(output)}.xlsx"]
    write_xlsx(report.files[0], book)
    return report


def _newest_results(folder: Path, notes: list[str]) -> dict[int, Path]:
    paths = sorted(folder.glob("*"), key=lambda path: path.name.lower())
    found = [(int(match[1]), path) for path in paths if (match := _RESULT.fullmatch(path.name))]
    if not found:
        raise TrainprobeError(
            f"{folder} holds no compare_result_rank<N>_<time> table. "
            "Give the output folder of a comparison of two step folders."
        )
    newest = dict(sorted(dict(found).items()))
    if len(newest) < len(found):
        notes.append(f"{folder} holds several results of a rank, and the newest were merged")
    return newest


def _metrics(
    ranks: dict[int, dict[str, _Row]], chosen: tuple[str, ...], folder: Path, config: Path
) -> list[str]:
    rows = [row for rows in ranks.values() for row in list(rows.values())[:1]]
    modes = (METRICS[mode] for mode in (STATISTICS, TENSOR))
    shared = (names for names in modes if all(folded(names[0]) in row for row in rows))
    if not (known := {folded(name): name for name in next(shared, ())}):
        raise TrainprobeError(
            f"{folder} holds results of checksums, or of several modes. "
            "Merge only results of statistics, or only results of tensors."
        )
    for name in chosen:
        if folded(name) not in known:
            raise TrainprobeError(
                f"{config}: these results have no {name!r}. "
                f"Choose from {', '.join(known.values())}."
            )
    return [known[folded(name)] for name in chosen] or list(known.values())


def _cell(text: str | None) -> str | float:
    with suppress(ValueError):
        if text and text[-1].isdigit():
            return float(text)
    return text or ABSENT
