"""The two CSV files of a precheck. They grow call by call, so that a check can be resumed."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trainprobe.compat.results.precheck.calls import RESULTS, SKIP, Half, Replayed
from trainprobe.compat.results.precheck.output_metrics import METRIC_COLUMNS, first_stage
from trainprobe.formats.msprobe.names import BACKWARD, FORWARD
from trainprobe.formats.tables import folded, read_records
from trainprobe.report.tables import csv_lines, write_csv
from trainprobe.schema.errors import TrainprobeError
from trainprobe.schema.records import NONE, Check
from trainprobe.store.files import own_file

RESULT_COLUMNS = ("API name", "Forward Test Success", "Backward Test Success", "Message")
_EVIDENCE = [f"trainprobe {x}" for x in ("Verdict", "Operator", "Standard", "Error", "Bound")]
DETAIL_COLUMNS = (
    *("API Name", "Bench Dtype", "DEVICE Dtype", "Shape"),
    *(*METRIC_COLUMNS, "Status", "Message", *_EVIDENCE),
)
RESULT, DETAILS = "accuracy_checking_result_", "accuracy_checking_details_"


class Ledger:
    def __init__(self, result: Path) -> None:
        self.files = [result, result.with_name(result.name.replace(RESULT, DETAILS, 1))]

    def start(self) -> None:
        for path, columns in zip(self.files, (RESULT_COLUMNS, DETAIL_COLUMNS), strict=True):
            write_csv(path, columns, ())

    def resume(self) -> dict[str, Replayed]:
        """The finished calls. Both files are written anew, without a call that was cut short."""
        result, details = self.files
        if result == details:
            raise TrainprobeError(f"{result} is not named {RESULT}<time>.csv. Give that file.")
        results = [row for row in read_records(result, "API name") if row.get("forwardtestsuccess")]
        results = results[:-1]  # its row may be incomplete
        names, done, kept = {row["apiname"] for row in results}, dict[str, Replayed](), []
        for row in read_records(details, "API Name"):
            name, direction = split_name(row["apiname"])
            if (half := half_of(row)) is None and name in names:
                raise TrainprobeError(
                    f"{details} was not written by trainprobe, and holds no verdicts to go on "
                    "from. Leave out -csv_path."
                )
            if half and name in names:
                done.setdefault(name, Replayed(name, {})).halves[direction] = half
                kept.append(row)
        results = [row for row in results if row["apiname"] in done]
        for path, columns, rows in (
            (result, RESULT_COLUMNS, results),
            (details, DETAIL_COLUMNS, kept),
        ):
            write_csv(path, columns, ([_cell(r.get(folded(c), "")) for c in columns] for r in rows))
        return done

    def add(self, replayed: Replayed) -> None:
        halves = replayed.halves
        statuses = [halves[x].status if x in halves else "" for x in (FORWARD, BACKWARD)]
        message = "\n".join(dict.fromkeys(filter(None, map(_message, halves.values()))))
        details = [row for x, half in halves.items() for row in _rows(f"{replayed.call}.{x}", half)]
        # The result's row comes last: it marks the call as finished.
        for path, rows in (
            (self.files[1], details),
            (self.files[0], [[replayed.call, *statuses, message]]),
        ):
            try:
                with open(path, "ab", opener=own_file) as file:
                    file.write(csv_lines(rows))
            except OSError as error:
                raise TrainprobeError(
                    f"cannot write {path}: {error.strerror}. Make room, and go on with -csv_path."
                ) from None


def split_name(item: str) -> tuple[str, str]:
    """`Torch.add.0.forward.output.0` into the call and its direction."""
    for direction in FORWARD, BACKWARD:
        name, found, _ = item.rpartition(f".{direction}")
        if found:
            return name, direction
    return item, FORWARD


def half_of(row: dict[str, str]) -> Half | None:
    """None for a row that msprobe wrote."""
    result, operator, standard, error, bound = (row.get(folded(name), "") for name in _EVIDENCE)
    if result not in RESULTS:
        return None
    numbers = [x if isinstance(x := _cell(text), float) else 0.0 for text in (error, bound)]
    reason = row.get("message", "").partition("\n")[0].removeprefix(f"{operator}: ").rstrip(".")
    check = Check(NONE, result, standard, numbers[0], numbers[1], reason)
    return Half(check, operator, row.get("devicedtype", "").removeprefix("torch."))


def _cell(text: str) -> str | float:
    try:
        return float(text)
    except ValueError:
        return text


def _message(half: Half) -> str:
    reason = (
        ": ".join(filter(None, (half.operator, half.check.reason))) if half.check.reason else ""
    )
    return "\n".join(f"{text}." for text in (reason, half.remark) if text)


def _rows(name: str, half: Half) -> Iterator[Sequence[Any]]:
    check, message = half.check, _message(half)
    evidence = check.result, half.operator, check.standard, float(check.error), float(check.bound)
    if not half.outputs:
        yield [name, *[""] * (3 + len(METRIC_COLUMNS)), half.status, message, *evidence]
    for output in half.outputs:
        theirs = first_stage(output) if output.metrics and half.status != SKIP else half.status
        dissent = f"msprobe's fixed thresholds give: {theirs}." * (theirs != half.status)
        yield [
            f"{name}.output.{output.index}",
            *(f"torch.{dtype}" * bool(dtype) for dtype in (output.bench_dtype, output.dtype)),
            str(list(output.shape)),
            *(output.metrics.get(metric, "") for metric in METRIC_COLUMNS),
            *(half.status, "\n".join(filter(None, (message, dissent))), *evidence),
        ]
