import { go, useAddress } from "../address";
import { duration, extent } from "../format";
import { Card, Key, Select } from "../parts/frame";
import { MANY_RANKS, PARTS, type Profile, rankOrder } from "./model";

const MEAN = -1;

export function Breakdown({ profile }: { profile: Profile }) {
  const { ranks } = profile;
  const steps = [...new Set(profile.stepParts.flatMap(Object.keys))]
    .map(Number)
    .sort((a, b) => a - b);
  const asked = useAddress().number("step");
  const chosen = steps.find((step) => step === asked) ?? MEAN;
  const isOnHost = ranks.every(({ basis }) => basis === "host");
  const names = isOnHost ? { time_us: "on the host" } : PARTS;
  const times = ranks.map((rank, at) =>
    chosen === MEAN ? rank.mean_step : (profile.stepParts[at][chosen] ?? {}),
  );
  const totals = times.map(({ time_us = 0 }) => time_us);
  const longest = extent(totals)[1];
  if (!longest && chosen === MEAN) return null;
  const hasDevices = new Set(ranks.map(({ rank }) => rank)).size < ranks.length;
  const tools = (
    <>
      {Object.entries(names).map(([key, name]) => (
        <Key colour={key}>{name}</Key>
      ))}
      {steps.length > 0 && (
        <Select
          label="Step"
          value={chosen}
          options={[[MEAN, "mean"], ...steps]}
          pick={(step) => go({ step: step === MEAN ? null : step })}
        />
      )}
    </>
  );
  return (
    <Card title="Step time by rank" tools={tools}>
      <div class={ranks.length > MANY_RANKS ? "bars dense scrolls" : "bars"}>
        {rankOrder(profile).map((at) => {
          const { rank, device } = ranks[at];
          const isSlow = profile.slow_ranks.includes(rank);
          return (
            <div class={isSlow ? "slow" : ""}>
              <span>
                rank {rank} {hasDevices && <small>device {device}</small>} {isSlow && <b>slow</b>}
              </span>
              <span class="track">
                {Object.entries(names).map(([key, name]) => {
                  const time = times[at][key] ?? 0;
                  return (
                    time > 0 && (
                      <i
                        class={key}
                        style={{ width: `${(100 * time) / longest}%` }}
                        title={`${name}: ${duration(time)}`}
                      >
                        {time > 0.12 * longest && duration(time)}
                      </i>
                    )
                  );
                })}
              </span>
              <span class="number">{totals[at] ? duration(totals[at]) : "no events"}</span>
            </div>
          );
        })}
      </div>
    </Card>
  );
}
