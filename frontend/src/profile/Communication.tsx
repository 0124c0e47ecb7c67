import { go, useAddress } from "../address";
import { count, duration, extent, figure } from "../format";
import { Card, Select } from "../parts/frame";
import { HeatMap } from "../parts/HeatMap";
import { type Link, type Profile, rankOrder } from "./model";

const MOST_WRITTEN = 16; // ranks for which each cell still has room for its number
const LEAST_MEGABYTES = 1; // below it, latency decides, and a rate says nothing

export function LinkMatrix({ links }: { links: Link[] }) {
  const types = [...new Set(links.map(({ type }) => type))].sort();
  const asked = useAddress().text("links");
  const type =
    ["", ...types].find((each) => each === asked) ??
    links.find(({ lost_ms }) => lost_ms)?.type ??
    "";
  const cells = new Map<string, { megabytes: number; milliseconds: number; isSlow: boolean }>();
  const placed = links.filter(({ source, target }) => source !== null && target !== null);
  for (const link of placed.filter((each) => !type || each.type === type)) {
    const key = `${link.source} to ${link.target}`;
    const { megabytes = 0, milliseconds = 0, isSlow = false } = cells.get(key) ?? {};
    cells.set(key, {
      megabytes: megabytes + link.megabytes,
      milliseconds: milliseconds + link.transit_ms,
      isSlow: isSlow || link.lost_ms > 0,
    });
  }
  const [sources, targets] = (["source", "target"] as const).map((end) =>
    [...new Set(placed.map((link) => link[end] as number))].sort((a, b) => a - b),
  );
  const rate = (source: number, target: number) => {
    const cell = cells.get(`${source} to ${target}`);
    return cell?.milliseconds && cell.megabytes >= LEAST_MEGABYTES
      ? cell.megabytes / cell.milliseconds
      : Number.NaN;
  };
  // A copy within a device is far faster than any link, and would leave the scale no room.
  const rates = Float32Array.from(
    sources.flatMap((from) => targets.map((to) => (from === to ? Number.NaN : rate(from, to)))),
  );
  const fastest = Math.max(extent(rates)[1], 0);
  const tools = (
    <Select
      label="Collective"
      value={type}
      options={[["", "all"], ...types]}
      pick={(name) => go({ links: name })}
    />
  );
  return (
    <Card title="Links, in GB/s" tools={tools}>
      {targets.length > MOST_WRITTEN ? (
        <HeatMap
          label="Links"
          values={rates}
          columns={targets.length}
          scale={{ share: (value) => 1 - value / fastest, ends: [figure(fastest, 3), "0 GB/s"] }}
          height={360}
          names={sources.map((rank) => `from ${rank}`)}
          marks={sources.flatMap((from, row): [number, string][] =>
            targets.some((to) => cells.get(`${from} to ${to}`)?.isSlow) ? [[row, "slow"]] : [],
          )}
          tick={(column) => `to ${targets[column]}`}
          describe={(row, column) =>
            `${sources[row]} to ${targets[column]}: ${figure(rate(sources[row], targets[column]), 3) || (cells.has(`${sources[row]} to ${targets[column]}`) ? "under 1 MB" : "nothing was sent")}`
          }
        />
      ) : (
        <div class="scrolls">
          <table class="matrix">
            <tbody>
              <tr>
                <td />
                {targets.map((rank) => (
                  <th>to {rank}</th>
                ))}
              </tr>
              {sources.map((from) => (
                <tr>
                  <th>from {from}</th>
                  {targets.map((to) => {
                    const cell = cells.get(`${from} to ${to}`);
                    return (
                      <td
                        class={cell?.isSlow ? "slow" : ""}
                        style={{ "--share": from === to ? 0 : rate(from, to) / fastest || 0 }}
                        title={
                          cell &&
                          `${figure(cell.megabytes)} MB in ${duration(1000 * cell.milliseconds)}`
                        }
                      >
                        {cell && cell.megabytes < LEAST_MEGABYTES ? (
                          <small>under 1 MB</small>
                        ) : (
                          figure(rate(from, to), 3)
                        )}{" "}
                        {cell?.isSlow && "slow"}
                      </td>
                    );
                  })}
                </tr>
              ))}
            </tbody>
          </table>
        </div>
      )}
      {placed.length < links.length && (
        <p class="quiet">
          {count(links.length - placed.length)} links lead to members whose rank is not known.
        </p>
      )}
    </Card>
  );
}

export function Arrivals({ profile }: { profile: Profile }) {
  const ranks = rankOrder(profile).map((at) => profile.ranks[at]);
  const isSlow = (rank: number) => profile.slow_ranks.includes(rank);
  return (
    <Card title="Collectives" tools={<small>Totals over all steps</small>}>
      <div class="scrolls">
        <table>
          <thead>
            <tr>
              <th>rank</th>
              <th class="number">waits</th>
              <th class="number">transfers</th>
              <th class="number">arrives last</th>
            </tr>
          </thead>
          <tbody>
            {ranks.map(
              ({ rank, across_ranks: late }) =>
                late && (
                  <tr class={isSlow(rank) ? "differs" : ""}>
                    <td>
                      {rank} {isSlow(rank) && "(slow)"}
                    </td>
                    <td class="number">{duration(late.waiting_us)}</td>
                    <td class="number">{duration(late.transferring_us)}</td>
                    <td class="number">
                      {count(late.last_in)} of {count(late.of)}
                    </td>
                  </tr>
                ),
            )}
          </tbody>
        </table>
      </div>
    </Card>
  );
}
