// The verdict on runs, with the culprit's source lines and a NaN's way.
import { fileName } from "../format";
import { Button, Card, Verdict } from "../parts/frame";
import { index, isComparison, SIDES, type Source } from "./model";
import { Sign } from "./Sign";
import { goTo } from "./selection";

export function Finding() {
  const [culprit] = index.culprits;
  if (!culprit) return <Verdict />;
  const { file, line, source } = culprit;
  const own =
    index.sources[0] ??
    (file && line ? { file, line, function: "", lines: [[line, source]] } : null);
  const theirs = index.sources[1];
  const text = (of: Source) => of.lines.find(([number]) => number === of.line)?.[1];
  const differs = own && theirs && text(own as Source) !== text(theirs);
  const aside = own && (
    <div class="sources">
      <Lines source={own as Source} side={differs ? SIDES[0] : ""} around={differs ? 1 : 3} />
      {differs && <Lines source={theirs} side={SIDES[1]} around={1} />}
    </div>
  );
  return (
    <Verdict aside={aside}>
      <p class="finding">
        <Button class="bare code" press={() => goTo(culprit)} title="Show the culprit">
          {culprit.module || "(root)"}
        </Button>{" "}
        {index.summary.finding?.[0]}
      </p>
      {index.summary.finding?.slice(1).map((each) => (
        <p>{each}</p>
      ))}
    </Verdict>
  );
}

function Lines({ source, side, around }: { source: Source; side: string; around: number }) {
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

export function Trails() {
  if (isComparison || !index.trails.length) return null;
  const steps = new Set(index.trails.flatMap(({ stops }) => stops.map(({ step }) => step)));
  return (
    <Card title="Path of the NaN or Inf" class="trails">
      {index.trails.map(({ ranks, rank, arrived, stops, target }, number) => (
        <div class="trail">
          <b>{ranks}</b>
          <ol>
            {stops.map((stop, at) => (
              <li>
                <Button
                  class={`stop ${at || arrived || number ? "" : "cause"}`}
                  press={() => goTo({ ...stop, rank })}
                  title={`${stop.op}, in ${stop.phase} of step ${stop.step}`}
                >
                  <Sign group={at || arrived || number ? "victim" : "cause"} />
                  {stop.module || (at ? stop.op : "")}
                  <small>
                    {at ? "" : `${arrived ? "arrives by" : "originates in"} ${stop.op} `}
                    {stop.phase !== stops[at - 1]?.phase &&
                      stop.phase !== "forward" &&
                      `${stop.phase} `}
                    {steps.size > 1 && stop.step !== stops[at - 1]?.step && `step ${stop.step}`}
                  </small>
                </Button>
              </li>
            ))}
            <li>
              <b>{target}</b>
            </li>
          </ol>
        </div>
      ))}
    </Card>
  );
}
