// All that is known of the selected call, or else of the opened module.
import { load } from "../data";
import { count, figure, fileName, scientific } from "../format";
import { Button, Pending } from "../parts/frame";
import { useHeld } from "../parts/steady";
import { index, isComparison, NONE, SIDES, type Side, type Step } from "./model";
import { Pictures } from "./Pictures";
import { Sign } from "./Sign";
import { type Selection, selectCall, siteOf } from "./selection";
import { Tally } from "./Tally";

type Cells = (string | undefined)[]; // by side
type Table = [string, Cells][];
type Tensors = Map<string, Map<string, string>>;

interface Chunk {
  calls: [number[], number[]][];
  specs: [string, string][];
  values: [number, ...(number | string | null)[]][];
}

const STATISTICS = ["min", "max", "mean", "norm"];
const COUNTS = ["zeros", "NaN", "+Inf", "-Inf"];
const NARROW_CELL = 13; // characters
const MOST_TENSORS = 12; // of a call's inputs or outputs at first

export function Details({ step, selection }: { step: Step; selection: Selection }) {
  const { side, call, module } = selection;
  const own = step.sides[side];
  const both = (mine: number, theirs = NONE) =>
    step.sides.map((_, at) => (at === side ? mine : theirs));
  return (
    <section class="card details" aria-label="Details">
      {call === NONE ? (
        <ModuleDetails
          step={step}
          side={own}
          module={module}
          modules={both(module, own.counterpart.get(module))}
        />
      ) : (
        <CallDetails
          key={`${side}/${siteOf(own, call)}`} // the same call in another step keeps its folds
          step={step}
          number={side}
          calls={both(call, own.calls.partner[call])}
        />
      )}
    </section>
  );
}

function ModuleDetails({
  step,
  side,
  module,
  modules,
}: {
  step: Step;
  side: Side;
  module: number;
  modules: number[];
}) {
  const records = modules.map((at, number) => step.sides[number].calls.modules[at]);
  const settings = records.map((each) => each && new Map([["class", each.type], ...each.settings]));
  const notes = side.calls.notes.filter(([call]) => call === NONE && side.parent(module) === NONE);
  return (
    <>
      <h2>
        <Sign group={side.moduleGroup(module)} />{" "}
        {module === NONE ? "Whole step" : side.path(module)}
      </h2>
      <Tally side={side} module={module} />
      <Paired title="Settings" table={sideBySide(settings)} marksChanges />
      {notes.map(([, text]) => (
        <p class="quiet">Note: {text}</p>
      ))}
      <p class="quiet">
        Choose a call in the graph, the chart or the list to see its tensors and stack.
      </p>
    </>
  );
}

function CallDetails({ step, number, calls }: { step: Step; number: number; calls: number[] }) {
  const [side, call] = [step.sides[number], calls[number]];
  const { level, bound, forward, module, notes, state } = side.calls;
  const settings = calls.map((at, each) => {
    const { signatures, signature, modules } = step.sides[each].calls;
    const isEdge = at !== NONE && ["enter", "exit"].includes(step.sides[each].kind(at));
    const more = isEdge ? (modules[step.sides[each].calls.module[at]]?.settings ?? []) : [];
    return at === NONE ? undefined : new Map([...signatures[signature[at]].arguments, ...more]);
  });
  const tensors = useHeld(`${step.key}/${calls}`, () =>
    Promise.all(calls.map((at, each) => tensorsOf(step, each, at))),
  );
  const names = [...new Set(tensors.data?.toReversed().flatMap((own) => [...(own?.keys() ?? [])]))];
  const tables = names.map((name) => (
    <Paired title={name} table={sideBySide(tensors.data?.map((own) => own?.get(name)) ?? [])} />
  ));
  const other = calls[1 - number] ?? NONE;
  const otherName = other !== NONE && step.sides[1 - number].name(other);
  return (
    <>
      <h2>
        <Sign group={side.group(call)} /> {side.name(call)}
      </h2>
      <p class="quiet">
        {side.path(module[call])}, {side.phase(call)}, call {call}{" "}
        {number > 0 && "of the reference"}
      </p>
      <p>
        <b>{index.states[state[call]][0]}</b>
        {isComparison && !!level[call] && `: error ${scientific(level[call])}`}
        {!!level[call] && !!bound[call] && `; rounding explains up to ${scientific(bound[call])}`}
      </p>
      {otherName && otherName !== side.name(call) && (
        <p>
          In the {SIDES[1 - number]}: {otherName}
        </p>
      )}
      {forward[call] !== NONE && (
        <p>
          The gradient of{" "}
          <Button class="bare" press={() => selectCall(number, forward[call])}>
            {side.name(forward[call])}
          </Button>
        </p>
      )}
      {notes.map(([at, text]) => at === call && <p class="gap">{text}</p>)}
      <Paired title="Arguments" table={sideBySide(settings)} marksChanges />
      {step.withTensors.has(calls[0]) && <Pictures path={`${step.key}/${calls[0]}`} />}
      <div aria-busy={tensors.isStale}>
        {tensors.data ? tables.slice(0, MOST_TENSORS) : <Pending state={tensors} />}
        {tables.length > MOST_TENSORS && (
          <details>
            <summary>{count(tables.length - MOST_TENSORS)} more tensors</summary>
            {tables.slice(MOST_TENSORS)}
          </details>
        )}
      </div>
      {calls.map(
        (at, each) => at !== NONE && <Stack side={step.sides[each]} number={each} call={at} />,
      )}
    </>
  );
}

async function tensorsOf(step: Step, number: number, call: number): Promise<Tensors | undefined> {
  if (call === NONE) return undefined;
  const chunk = await load<Chunk>(
    `tensors/${step.key}/${number}/${Math.floor(call / index.chunk)}`,
  );
  const { calls, kind } = step.sides[number];
  const signature = calls.signatures[calls.signature[call]];
  const [inputs, outputs] = chunk.calls[call % index.chunk];
  const describe = (value: number) => {
    const [spec, ...numbers] = chunk.values[value];
    const counts = COUNTS.map((name, at) => [name, numbers[4 + at] as number | string] as const);
    return new Map([
      ["dtype", chunk.specs[spec][0].split(" ")[0]],
      ["shape", chunk.specs[spec][0].replace(/^\S+ /, "")],
      ...STATISTICS.slice(0, numbers.length).map(
        (name, at) => [name, figure(numbers[at], 6) || "none"] as const,
      ),
      ...counts
        .filter(([, found]) => found)
        .map(([name, found]) => [name, found.toLocaleString("en-US")] as const),
      ["layout", chunk.specs[spec][1]],
    ]);
  };
  const input = kind(call) === "operator" ? "Input" : "Tensor";
  return new Map([
    ...outputs.map(
      (value, slot) => [`Output: ${signature.outputs[slot]}`, describe(value)] as const,
    ),
    ...inputs.map(
      (value, slot) => [`${input}: ${signature.inputs[slot]}`, describe(value)] as const,
    ),
  ]);
}

function sideBySide(sides: (Map<string, string> | undefined)[]): Table {
  const names = new Set(sides.flatMap((own) => [...(own?.keys() ?? [])]));
  return [...names].map((name) => [name, sides.map((own) => own && (own.get(name) ?? ""))]);
}

// A long name breaks between its parts.
const breakable = (text: string) =>
  text.split(/(?<=[a-z\]][._])|(?<=[a-z])(?=[A-Z])/).flatMap((part) => [part, <wbr />]);

const isShared = ([ours, theirs]: Cells) => ours === theirs && (ours?.length ?? 0) > NARROW_CELL;

function Paired({
  title,
  table,
  marksChanges,
}: {
  title: string;
  table: Table;
  marksChanges?: boolean;
}) {
  if (!table.some(([, cells]) => cells.some(Boolean))) return null;
  const differs = (cells: Cells) =>
    marksChanges && !cells.includes(undefined) && new Set(cells).size > 1;
  return (
    <table class={table.some(([name]) => name.length > 9) ? "paired named" : "paired"}>
      <caption>{title}</caption>
      {isComparison && (
        <thead>
          <tr>
            <td />
            <th>reference</th>
            <th>suspect</th>
          </tr>
        </thead>
      )}
      <tbody>
        {table.map(
          ([name, cells]) =>
            cells.some(Boolean) && (
              <tr class={differs(cells) ? "differs" : ""}>
                <th scope="row">
                  {breakable(name)}
                  {differs(cells) && "\u00a0≠"}
                </th>
                {isShared(cells) ? (
                  <td colSpan={2}>
                    {breakable(cells[0] ?? "")} <small>in both</small>
                  </td>
                ) : (
                  cells.toReversed().map((cell) => <td>{breakable(cell || "–")}</td>)
                )}
              </tr>
            ),
        )}
      </tbody>
    </table>
  );
}

function Stack({ side, number, call }: { side: Side; number: number; call: number }) {
  const frames = [];
  for (let at = side.calls.place[call]; at !== NONE; at = side.calls.places[at][0]) {
    frames.push(side.calls.places[at]);
  }
  if (!frames.length) return null;
  return (
    <details class="stack" open={!number}>
      <summary>Stack{isComparison && ` of the ${SIDES[number]}`}</summary>
      {frames.map(([, file, line, name, text]) => (
        <p title={file}>
          <small>
            {fileName(file)}:{line} in {name}
          </small>
          <code>{text}</code>
        </p>
      ))}
    </details>
  );
}
