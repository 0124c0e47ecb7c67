"""Judges verdicts by a seed's label. Imports no framework, so that kept runs score quickly."""

from collections import Counter, defaultdict

from trainprobe import Verdict

LARGE = 5  # times the healthy pair's error


class Score:
    def __init__(self, verbose: bool):
        self.verbose = verbose
        self.faults: dict[str, Counter] = defaultdict(Counter)
        self.rewrites: dict[str, Counter] = defaultdict(Counter)
        self.total: Counter = Counter()

    def add(self, label: dict, healthy: Verdict, faulty: Verdict) -> None:
        placed = is_placed(label, faulty.culprit)
        # The kind of a culprit in another place is right only by luck.
        named = placed and _plain(faulty.culprit.kind) in label["kinds"]
        large = label["size"] >= LARGE
        counts = {"pairs": 1, "placed": placed, "right kind": named, "large": large}
        counts |= {"passed": faulty.passed, "large passed": large and faulty.passed}
        counts |= {"alarms": not healthy.passed}
        rows = [self.rewrites[name] for name in label["rewrites"] or ["(none)"]]
        for row in self.total, self.faults[label["fault"]], *rows:
            row.update({name: int(count) for name, count in counts.items()})
        for fault in label["redrawn"]:
            self.faults[fault]["redrawn"] += 1
            self.total["redrawn"] += 1

        if not healthy.passed:
            self._print("alarm", label, "", healthy)
        if not named:
            title = "passed" if faulty.passed else "wrong kind" if placed else "misplaced"
            fault = f"{label['fault']} from step {label['first_step']} in {label['modules'][:3]}"
            self._print(title, label, f" {fault} size {label['size']:.3g}", faulty)

    def report(self) -> None:
        columns = ["pairs", "placed", "right kind", "passed", "large", "large passed", "redrawn"]
        _print_table("fault", self.faults, columns)
        _print_table("rewrite", self.rewrites, ["pairs", "alarms", "placed", "right kind"])
        total, pairs = self.total, self.total["pairs"]
        print()
        for title, name in (
            ("placed", "placed"),
            ("placed, with the right kind", "right kind"),
            ("healthy pairs not passed", "alarms"),
        ):
            print(f"{title}: {total[name]} of {pairs} ({total[name] / max(pairs, 1):.1%})")
        print(
            f"faults that pass at {LARGE} or more times the healthy error: "
            f"{total['large passed']} of {total['large']}"
        )
        print(f"faults redrawn because they changed nothing: {total['redrawn']}")

    def _print(self, title: str, label: dict, fault: str, verdict: Verdict) -> None:
        said = _plain(verdict.status)
        if culprit := verdict.culprit:
            said += f" step {culprit.step} {culprit.module!r} {_plain(culprit.phase)}"
            said += f": {_plain(culprit.kind)}"
        setup = [label[key] for key in ("seed", "architecture", "precision", "optimizer")]
        setup += [key for key in ("masters", "checkpointing") if label[key]]
        setup += ["ranks"] * (label["ranks"] > 1)
        rewrites = ",".join(label["rewrites"])
        print(f"{title}: {' '.join(map(str, setup))} [{rewrites}]{fault} -> {said}", flush=True)
        if self.verbose:
            print(verdict)


def is_placed(label: dict, culprit) -> bool:
    if culprit is None or (culprit.step or 0) < label["first_step"]:
        return False
    if label["all_weights"] and _plain(culprit.phase) == "optimizer":
        return True
    return culprit.module in label["modules"]


def _plain(value) -> str:
    return getattr(value, "value", value)


def _print_table(title: str, rows: dict[str, Counter], columns: list[str]) -> None:
    print(f"\n{title:28}", *columns, sep="  ")
    for name, row in sorted(rows.items()):
        print(f"{name:28}", *(f"{row[column]:{len(column)}}" for column in columns), sep="  ")
