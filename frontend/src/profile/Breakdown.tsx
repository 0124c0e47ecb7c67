import { go, useAddress } from "../address";
import { duration, extent } from "../format";
import { Card, Key, Select } from "../parts/frame";
import { PARTS, type Profile, type Times } from "./model";

const MEAN = -1;

export function Breakdown({ profile }: { profile: Profile }) {
  const { ranks } = profile;
  const steps = [...new Set(ranks.flatMap((rank) => rank.steps.map(({ step }) => step ?? 0)))].sort(
    (a, b) => a - b,
  );
  const chosen = useAddress().number("step") ?? MEAN;
  const isOnHost = ranks.every(({ basis }) => basis === "host");
  const names = isOnHost ? { host_us: "on the host" } : PARTS;
  const times = ranks.map((rank, at): Times => {
    const own = rank.steps.filter(({ step }) => chosen === MEAN || step === chosen);
    if (isOnHost)
      return { host_us: own.reduce((sum, { host_us = 0 }) => sum + host_us / own.length, 0) };
    const [step = {}] = own;
    const idle_us = (step.free_us ?? 0) + (step.idle_before_us ?? 0) + (step.idle_after_us ?? 0);
    return chosen === MEAN ? profile.parts[at] : { ...step, idle_us };
  });
  const totals = times.map((own) =>
    Object.keys(names).reduce((sum, key) => sum + (own[key] ?? 0), 0),
  );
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
      <div class={ranks.length > 12 ? "bars dense scrolls" : "bars"}>
        {ranks.map(({ rank, device }, at) => (
          <div class={rank === profile.slow_rank ? "slow" : ""}>
            <span>
              rank {rank} {hasDevices && <small>device {device}</small>}{" "}
              {rank === profile.slow_rank && <b>slow</b>}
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
                      {time > 0.07 * longest && duration(time)}
                    </i>
                  )
                );
              })}
            </span>
            <span class="number">{totals[at] ? duration(totals[at]) : "no events"}</span>
          </div>
        ))}
      </div>
    </Card>
  );
}
