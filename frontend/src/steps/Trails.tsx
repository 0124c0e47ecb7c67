// A NaN's way from its origin to the harm: the ranks that it takes, and its stops on the open one.
import { Empty } from "../parts/frame";
import { index, type Step, type Trail } from "./model";
import { Sign } from "./Sign";
import { goTo, type Selection } from "./selection";

export function Trails({ step, selection }: { step: Step; selection: Selection }) {
  const open = index.trails.find(({ ranks }) => ranks.includes(step.rank));
  return (
    <section class="trails" aria-label="Path of the NaN or Inf">
      {index.ranks.length > 1 && (
        <div class="choices">
          {index.trails.map((trail) => (
            <button
              type="button"
              class="call"
              aria-pressed={trail === open}
              title={`${trail.name}\n${beginning(trail)}`}
              onClick={() => visit(trail, 0)}
            >
              <Sign group={trail.isOrigin ? "cause" : "victim"} />
              <span class="name">{trail.name}</span>
              <small class="where">{beginning(trail)}</small>
            </button>
          ))}
        </div>
      )}
      {open ? (
        <Stops trail={open} step={step} call={selection.call} />
      ) : (
        <Empty>No path leads through rank {step.rank}.</Empty>
      )}
    </section>
  );
}

const beginning = ({ isOrigin, stops }: Trail) =>
  `${isOrigin ? "originates in" : "arrives by"} ${stops[0].op}`;

function visit({ rank, stops }: Trail, at: number) {
  // The verdict shows the finding that this path begins with.
  const finding = index.culprits.findIndex(
    (each) => each.rank === rank && each.step === stops[0].step && each.call === stops[0].call,
  );
  goTo({ ...stops[at], rank }, finding < 0 ? {} : { finding: finding || null });
}

function Stops({ trail, step, call }: { trail: Trail; step: Step; call: number }) {
  const { stops, rank } = trail;
  return (
    <ol class="choices">
      {stops.map((stop, at) => {
        const words = [
          at ? stop.op : beginning(trail),
          stop.phase !== "forward" && stop.phase,
          stop.step !== stops[0].step && `step ${stop.step}`,
          trail.ranks.length > 1 && !at && `as on rank ${rank}`,
        ];
        return (
          <li>
            <button
              type="button"
              class="call"
              aria-pressed={step.key === `${rank}/${stop.step}` && call === stop.call}
              title={`${stop.module}\n${stop.op}, in ${stop.phase} of step ${stop.step}`}
              onClick={() => visit(trail, at)}
            >
              <Sign group={trail.isOrigin && !at ? "cause" : "victim"} />
              <span class="name path">
                <bdi>{stop.module || "(root)"}</bdi>
              </span>
              <small class="where">{words.filter(Boolean).join(", ")}</small>
            </button>
          </li>
        );
      })}
      <li class="target">{trail.target}</li>
    </ol>
  );
}
