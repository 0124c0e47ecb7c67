import { useState } from "preact/hooks";
import { go, useAddress } from "../address";
import { download, gzipped, unzipped, useData } from "../data";
import { count, duration, figure, percent } from "../format";
import { Button, Card, Page, Pending, Select, Verdict } from "../parts/frame";
import { Against } from "./Against";
import { Breakdown } from "./Breakdown";
import { Arrivals, LinkMatrix } from "./Communication";
import { Costs } from "./Costs";
import { Account, Findings } from "./Findings";
import { Memory } from "./Memory";
import type { Profile } from "./model";
import { Roofline } from "./Roofline";
import "./profile.css";

export function ProfileView() {
  const state = useData<Profile>("profile");
  const profile = state.data;
  const against = profile?.against?.problem ? undefined : profile?.against;
  return (
    <Page
      controls={profile && profile.status !== "memory only" && <Trace limit={profile.traceBytes} />}
    >
      <Verdict>
        {against && (
          <Button class="bare" press={() => document.querySelector(".against")?.scrollIntoView()}>
            See what takes longer
          </Button>
        )}
      </Verdict>
      {profile ? (
        <div class="profile">
          {profile.accountParts.length > 0 && <Findings profile={profile} />}
          {profile.accountParts.length > 0 && <Account profile={profile} />}
          <Breakdown profile={profile} />
          <Costs profile={profile} />
          {profile.roofline && <Roofline found={profile.roofline} profile={profile} />}
          {profile.ranks.some((rank) => rank.memory) && <Memory profile={profile} />}
          {against && <Against against={against} />}
          <Kernels profile={profile} />
          {profile.links.length > 0 && <LinkMatrix links={profile.links} />}
          {profile.ranks.some((rank) => rank.across_ranks) && <Arrivals profile={profile} />}
        </div>
      ) : (
        <Pending state={state} />
      )}
    </Page>
  );
}

function Trace({ limit }: { limit: number }) {
  const [message, setMessage] = useState("");
  const save = async () => {
    setMessage("Merging the ranks…");
    try {
      const blob = await gzipped("trace");
      const start = (await unzipped(blob).getReader().read()).value;
      if (new TextDecoder().decode(start?.slice(0, 10)) === '{"problem"') {
        throw new Error((await new Response(unzipped(blob)).json()).problem);
      }
      download("trace.json.gz", blob);
      setMessage(
        `Open it in Perfetto. Past ${figure(limit / 1e6)} MB, the shortest events are left out.`,
      );
    } catch (error) {
      setMessage((error as Error).message);
    }
  };
  return (
    <>
      <small role="status">{message}</small>
      <Button class="primary" press={save}>
        Save the trace
      </Button>
    </>
  );
}

function Kernels({ profile }: { profile: Profile }) {
  const tallies = profile.kernels;
  const keys = Object.keys(tallies).filter((key) => tallies[key].length);
  const key =
    [useAddress().text("by"), "by_type"].find((each) => keys.includes(each ?? "")) ?? keys[0];
  if (!key) return null;
  const total = profile.kernelTotals[key] || 1;
  const options = keys.map((each): [string, string] => [each, each.slice(3).replaceAll("_", " ")]);
  return (
    <Card
      title={key === "by_host_operator" ? "Top operators" : "Top kernels"}
      tools={
        <>
          <small>Totals over all steps and ranks</small>
          <Select label="By" value={key} options={options} pick={(by) => go({ by })} />
        </>
      }
    >
      <div class="scrolls">
        <table>
          <thead>
            <tr>
              <th>name</th>
              <th class="number">calls</th>
              <th class="number">total time</th>
              <th class="number">share</th>
              <th />
            </tr>
          </thead>
          <tbody>
            {tallies[key].slice(0, 50).map((kernel) => (
              <tr>
                <td class="long" title={kernel.name}>
                  {kernel.name}
                </td>
                <td class="number">{count(kernel.count)}</td>
                <td class="number">{duration(kernel.total_us)}</td>
                <td class="number">{percent(kernel.total_us / total)}</td>
                <td class="share">
                  <i style={{ width: `${(100 * kernel.total_us) / tallies[key][0].total_us}%` }} />
                </td>
              </tr>
            ))}
          </tbody>
        </table>
      </div>
    </Card>
  );
}
