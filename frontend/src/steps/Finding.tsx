// The verdict on runs: its findings, and the chosen one with its evidence, remedy and source lines.
import { useAddress } from "../address";
import { fileName } from "../format";
import { Button, Lines, Verdict } from "../parts/frame";
import { type Culprit, index, SIDES, type Source, type Step } from "./model";
import { Sign } from "./Sign";
import { goTo } from "./selection";
import { Coverage } from "./Tally";

export const goToFinding = (number: number) =>
  index.culprits[number] && goTo(index.culprits[number], { finding: number || null });

export function useFinding(): number {
  const number = useAddress().number("finding") ?? 0;
  return number < index.culprits.length ? number : 0;
}

export function Findings({ step }: { step?: Step }) {
  const number = useFinding();
  const culprit = index.culprits[number];
  if (!culprit) {
    return (
      <div class="outcome">
        <Verdict>
          <Coverage step={step} />
        </Verdict>
      </div>
    );
  }
  const aside = (
    <div class="sources">
      <Sources culprit={culprit} />
      <div>
        <Coverage step={step} />
        <Lines lines={index.summary.lines} />
      </div>
    </div>
  );
  return (
    <div class="outcome">
      {index.culprits.length > 1 && <List chosen={number} />}
      <Verdict aside={aside} title={culprit.moment} lines={culprit.lines}>
        <p class="finding">
          <Button class="bare code" press={() => goToFinding(number)} title="Show its call">
            {culprit.module || "(root)"}
          </Button>{" "}
          {culprit.reason}
        </p>
      </Verdict>
    </div>
  );
}

function List({ chosen }: { chosen: number }) {
  const place = ({ rank, module, file, line }: Culprit) =>
    [
      index.ranks.length > 1 && `rank ${rank}`,
      file && `${file.split(/[\\/]/).at(-1)}:${line}`,
      module,
    ]
      .filter(Boolean)
      .join(", ");
  return (
    <section class="card choices" aria-label="Findings">
      <h2>{index.culprits.length} findings</h2>
      {index.culprits.map((each, number) => (
        <button
          type="button"
          class="call"
          aria-pressed={number === chosen}
          title={`${place(each)}\n${each.reason}`}
          onClick={() => goToFinding(number)}
        >
          <Sign group="cause" />
          <span class="name">{each.kind}</span>
          <small class="where">{place(each)}</small>
        </button>
      ))}
    </section>
  );
}

function Sources({ culprit: { file, line, source, sources } }: { culprit: Culprit }) {
  const own: Source | null =
    sources[0] ?? (file && line ? { file, line, function: "", lines: [[line, source]] } : null);
  const theirs = sources[1];
  const text = (of: Source) => of.lines.find(([number]) => number === of.line)?.[1];
  if (!own) return null;
  if (!theirs || text(own) === text(theirs)) return <Excerpt source={own} side="" around={1} />;
  return (
    <>
      <Excerpt source={own} side={SIDES[0]} around={0} />
      <Excerpt source={theirs} side={SIDES[1]} around={0} />
    </>
  );
}

function Excerpt({ source, side, around }: { source: Source; side: string; around: number }) {
  const at = source.lines.findIndex(([number]) => number === source.line);
  const lines = source.lines.slice(Math.max(at - around, 0), at + around + 1);
  return (
    <figure class="source">
      <figcaption title={source.file}>
        <b>
          {fileName(source.file)}:{source.line}
        </b>
        {source.function && ` in ${source.function}`} <small>{side}</small>
      </figcaption>
      {lines.map(([number, text], place) => (
        <div
          class={number === source.line ? "marked" : ""}
          data-after-gap={(place > 0 && number > lines[place - 1][0] + 1) || undefined}
        >
          <span>{number}</span>
          <code>{text}</code>
        </div>
      ))}
    </figure>
  );
}
