import { go, useAddress } from "../address";
import { duration, extent } from "../format";
import { Card, Tabs } from "../parts/frame";
import { type Change, PARTS, PLACES, type Profile } from "./model";
import { Name } from "./Name";

const MOST_ROWS = 8;

export function Against({ against }: { against: NonNullable<Profile["against"]> }) {
  const asked = useAddress();
  const least = against.step.baseline_us / 200;
  const parts = (
    against.account.length
      ? against.account
      : against.parts.map((part) => ({ ...part, name: PARTS[part.name] }))
  ).filter(({ us, baseline_us }) => Math.max(us, baseline_us) >= least);
  const largest =
    extent(
      [against.step, ...parts, ...against.kernels, ...against.operators, ...against.layers]
        .concat(against.modules, against.sources)
        .map(({ change_us }) => Math.abs(change_us)),
    )[1] || 1;
  const row = ({ name, baseline_us, us, change_us }: Change, isPath = false, isCause = false) => (
    <tr class={isCause ? "largest" : ""}>
      <Name text={name} isPath={isPath} />
      <td class="number">{duration(baseline_us)}</td>
      <td class="number">{duration(us)}</td>
      <td class="number">
        {change_us > 0 && "+"}
        {duration(change_us)}
      </td>
      <td class="change">
        <i
          class={change_us > 0 ? "more" : "less"}
          style={{ width: `${(50 * Math.abs(change_us)) / largest}%` }}
        />
      </td>
    </tr>
  );
  const columns = (
    <>
      <th class="number">reference</th>
      <th class="number">suspect</th>
      <th class="number">change</th>
      <th />
    </>
  );
  const group = (setting: string, lists: Record<string, Change[]>, isPath: boolean) => {
    const names = Object.keys(lists).filter((name) => lists[name].length);
    const name = names.find((each) => each === asked.text(setting)) ?? names[0];
    return (
      name && (
        <tbody>
          <tr>
            <th>
              Largest changes, by{" "}
              {names.length > 1 ? (
                <Tabs names={names} chosen={name} pick={(each) => go({ [setting]: each })} />
              ) : (
                name
              )}
            </th>
            {columns}
          </tr>
          {lists[name].slice(0, MOST_ROWS).map((change) => row(change, isPath))}
        </tbody>
      )
    );
  };
  // Without comparable kernels, that list is by operator too, and adds nothing.
  const kernels = against.kernels_by === "type" || !against.operators.length ? against.kernels : [];
  const places = (["layers", "modules", "sources"] as const).map((key) => [
    PLACES[key],
    against[key],
  ]);
  return (
    <Card title="What takes longer" class="wide against">
      <table>
        <tbody>
          <tr>
            <th>In a step</th>
            {columns}
          </tr>
          {row({
            ...against.step,
            name: against.is_of_slowest_rank ? "all, on the slowest rank" : "all",
          })}
          {parts.map((part) => row(part, false, part.name === against.cause?.name))}
        </tbody>
        {group("changed", { operators: against.operators, kernels }, false)}
        {group("changed-in", Object.fromEntries(places), true)}
      </table>
    </Card>
  );
}
