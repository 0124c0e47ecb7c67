import { duration, extent, percent, spans } from "../format";
import { Card } from "../parts/frame";
import type { Profile } from "./model";

export function Findings({ profile }: { profile: Profile }) {
  const step = profile.plain_step_us || profile.step.time_us;
  const ranks = new Set(profile.ranks.map(({ rank }) => rank)).size;
  const tools = !!profile.plain_step_us && profile.findings.length > 0 && (
    <small>Shares are of a step without the profiler, {duration(step)}</small>
  );
  return (
    <Card title="What to change" tools={tools} class="wide">
      {profile.findings.length > 0 && (
        <ol class="findings">
          {profile.findings.map((each) => (
            <li>
              <span class="number">
                <b>{duration(each.time_us)}</b>
                {step > 0 && <small>{percent(each.time_us / step, 0)} of a step</small>}
              </span>
              <div>
                <p>
                  <b>{each.kind}</b> <code>{each.where}</code>
                  {each.ranks.length > 0 &&
                    each.kind !== "slow rank" &&
                    each.ranks.length < ranks &&
                    `, on rank ${spans(each.ranks)}`}
                </p>
                {each.detail && (
                  <p class="quiet">{`${each.detail[0].toUpperCase()}${each.detail.slice(1)}.`}</p>
                )}
                <p>{each.advice}</p>
              </div>
            </li>
          ))}
        </ol>
      )}
      <p>{profile.notes.findings.join(" ")}</p>
    </Card>
  );
}

export function Account({ profile }: { profile: Profile }) {
  const [parts, step] = [profile.accountParts, profile.step.time_us];
  const longest = extent(parts.map(([, time_us]) => time_us))[1];
  return (
    <Card title="Where a step's time goes">
      <table>
        <tbody>
          {parts.map(([kind, time_us]) => (
            <tr>
              <td>{kind}</td>
              <td class="number">{duration(time_us)}</td>
              <td class="number">{percent(time_us / step)}</td>
              <td class="share broad">
                <i style={{ width: `${(100 * time_us) / longest}%` }} />
              </td>
            </tr>
          ))}
        </tbody>
      </table>
      <p class="quiet">{profile.notes.account.join(" ")}</p>
    </Card>
  );
}
