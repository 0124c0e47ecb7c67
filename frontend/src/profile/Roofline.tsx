import { useEffect, useRef } from "preact/hooks";
import { go, useAddress } from "../address";
import { count, counted, duration, extent, figure, percent, rate } from "../format";
import { Button, Card, Key } from "../parts/frame";
import type { Call, Profile } from "./model";

type Found = NonNullable<Profile["roofline"]>;

const ROOFS = ["float8", "float16", "tf32", "float32"];
const MOST_TICKS = 7;

const roofOf = ({ dtype }: Call) => ROOFS.find((name) => dtype.includes(name)) ?? "other";
const intensity = ({ flop, bytes }: Call) => (bytes ? flop / bytes : 0);
const nameOf = ({ operator, shapes }: Call) => `${operator} ${shapes}`;

export function Roofline({ found, profile }: { found: Found; profile: Profile }) {
  const chosen = useAddress().number("call");
  const list = useRef<HTMLDivElement>(null);
  useEffect(() => {
    // Only the list moves: scrollIntoView would pull the page away from the verdict.
    const box = list.current as HTMLElement;
    const row = box.querySelector<HTMLElement>("[aria-current=true]");
    const offset = row ? row.offsetTop - box.scrollTop : Number.NaN;
    if (offset < 24 || offset > box.clientHeight - 24) box.scrollTop += offset - 100;
  }, [chosen]);
  const calls = found.operators;
  const drawn = calls.filter(intensity);
  const hasPeak = calls.some(({ bound }) => bound);
  const dtypes = (roof: string) =>
    [...new Set(drawn.filter((call) => roofOf(call) === roof).map(({ dtype }) => dtype))].join(
      ", ",
    );
  const tools = [...ROOFS, "other"]
    .filter(dtypes)
    .map((roof) => <Key colour={`dtype ${roof}`}>{dtypes(roof)}</Key>);
  const notes = [
    ...profile.notes.roofline,
    !hasPeak && "No peak is known for these calls; --peak-tflops and --peak-bandwidth give one.",
    drawn.length > 0 &&
      drawn.length < calls.length &&
      `Only the table has the ${counted(calls.length - drawn.length, "call")} without FLOPs or bytes.`,
  ];
  return (
    <Card
      title="Roofline"
      tools={[<small>{profile.devices.join(", ")}</small>, tools]}
      class="wide"
    >
      <div class="roofline">
        {drawn.length > 0 && <Points found={found} chosen={chosen} />}
        <div class="scrolls" ref={list}>
          <table>
            <thead>
              <tr>
                <th>call</th>
                <th>dtype</th>
                <th class="number">in a step</th>
                <th class="number">TFLOP/s</th>
                <th class="number">GB/s</th>
                {hasPeak && <th class="number">of the peak</th>}
              </tr>
            </thead>
            <tbody>
              {calls.map((call, at) => (
                <tr aria-current={at === chosen}>
                  <td class="long" title={nameOf(call)}>
                    {intensity(call) ? (
                      <Button class="bare" press={() => go({ call: at === chosen ? null : at })}>
                        {call.operator}
                      </Button>
                    ) : (
                      call.operator
                    )}{" "}
                    <small>{call.shapes}</small>
                  </td>
                  <td>{call.dtype}</td>
                  <td class="number">{duration(call.time_us)}</td>
                  <td class="number">{rate(call.tflops)}</td>
                  <td class="number">{rate(call.gb_per_s)}</td>
                  {hasPeak && (
                    <td class="number">
                      {call.share_of_peak !== null && percent(call.share_of_peak, 0)}{" "}
                      <small class="bound">{call.bound}</small>
                    </td>
                  )}
                </tr>
              ))}
            </tbody>
          </table>
        </div>
      </div>
      <p class="quiet">{notes.filter(Boolean).join(" ")}</p>
    </Card>
  );
}

// Whole decades, with room for the points' own size. `at` gives a percentage.
function axis(values: number[], isUpward: boolean) {
  const [least, most] = extent(values.map(Math.log10));
  const [low, high] = [Math.floor(least - 0.15), Math.max(most + 0.35, Math.floor(least) + 1)];
  const stride = Math.ceil((high - low) / MOST_TICKS);
  const length = Math.floor((high - low) / stride) + 1;
  return {
    low: 10 ** low,
    high: 10 ** high,
    ticks: Array.from({ length }, (_, at) => 10 ** (low + at * stride)),
    at: (value: number) => {
      const share = (Math.log10(value) - low) / (high - low);
      return `${100 * (isUpward ? 1 - share : share)}%`;
    },
  };
}

function Points({ found: { operators, peak }, chosen }: { found: Found; chosen?: number }) {
  const drawn = operators.filter(intensity);
  const known = ROOFS.filter((name) => peak[name]);
  const used = known.filter((name) => drawn.some((call) => roofOf(call) === name));
  const roofs = (used.length ? used : known)
    .map((name) => ({ name, tflops: peak[name] as number }))
    .filter(({ tflops }, at, all) => tflops !== all[at - 1]?.tflops);
  const slope = (peak.memory ?? 0) / 1000; // TFLOP/s for each FLOP per byte
  const ridges = slope ? roofs.map(({ tflops }) => tflops / slope) : [];
  const x = axis([...drawn.map(intensity), ...ridges.flatMap((at) => [at / 2, at])], false);
  const y = axis(
    [...drawn, ...roofs].map(({ tflops }) => tflops),
    true,
  );
  const top = roofs.length ? extent(roofs.map(({ tflops }) => tflops))[1] : y.high;
  const [from, to] = [Math.max(x.low, y.low / slope), Math.min(x.high, top / slope)];
  const longest = extent(drawn.map(({ time_us }) => time_us))[1];
  const place = (call: Call, margin = 0) => ({
    cx: x.at(intensity(call)),
    cy: y.at(call.tflops),
    r: Math.max(13 * Math.sqrt(call.time_us / longest), 2.5) + margin,
  });
  const marked = operators[chosen ?? -1];
  return (
    <figure>
      <svg role="img" aria-label="TFLOP/s against FLOPs per byte">
        {x.ticks.map((tick) => (
          <>
            <line class="grid" x1={x.at(tick)} x2={x.at(tick)} y2="100%" />
            <text x={x.at(tick)} y="100%" dy="15" text-anchor="middle">
              {figure(tick)}
            </text>
          </>
        ))}
        {y.ticks.map((tick) => (
          <>
            <line class="grid" y1={y.at(tick)} y2={y.at(tick)} x2="100%" />
            <text x="-6" y={y.at(tick)} dy="4" text-anchor="end">
              {figure(tick)}
            </text>
          </>
        ))}
        <text x="50%" y="100%" dy="30" text-anchor="middle">
          FLOPs per byte; a point's area is its time
        </text>
        <text x="-6" y="-8" text-anchor="end">
          TFLOP/s
        </text>
        {slope > 0 && from < to && (
          <line
            class="roof"
            x1={x.at(from)}
            y1={y.at(from * slope)}
            x2={x.at(to)}
            y2={y.at(to * slope)}
          />
        )}
        {slope > 0 && (
          <text x="8" y="14">
            The slope is memory, at {rate(1000 * slope)} GB/s
          </text>
        )}
        {roofs.map(({ name, tflops }, at) => (
          <line
            class={`roof dtype ${name}`}
            x1={x.at(ridges[at] ?? x.low)}
            x2="100%"
            y1={y.at(tflops)}
            y2={y.at(tflops)}
          />
        ))}
        {operators.map(
          (call, at) =>
            intensity(call) > 0 && (
              // biome-ignore lint/a11y/noStaticElementInteractions: the table has a button for each
              <circle
                class={`dtype ${roofOf(call)}`}
                {...place(call)}
                onClick={() => go({ call: at })}
              >
                <title>
                  {`${nameOf(call)}\n${duration(call.time_us)} in a step, ${rate(call.tflops)} TFLOP/s, ${rate(intensity(call))} FLOPs per byte`}
                </title>
              </circle>
            ),
        )}
        {roofs.map(({ name, tflops }) => (
          <text x="100%" dx="5" y={y.at(tflops)} dy="4" class={`dtype ${name}`}>
            {count(Number(tflops.toPrecision(4)))}
          </text>
        ))}
        {marked && intensity(marked) > 0 && <circle class="chosen" {...place(marked, 3)} />}
      </svg>
    </figure>
  );
}
