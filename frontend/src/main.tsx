import { type FunctionComponent, render } from "preact";
import "uplot/dist/uPlot.min.css";
import "./style.css";
import "./parts/verdict.css";
import "./parts/tables.css";
import "./parts/charts.css";
import { index } from "./data";
import { keepScrollPosition } from "./parts/steady";
import { ProfileView } from "./profile/ProfileView";
import { ReportView } from "./report/ReportView";
import { StepsView } from "./steps/StepsView";
import { TrendsView } from "./trends/TrendsView";

const VIEWS: Record<string, FunctionComponent> = {
  steps: StepsView,
  trends: TrendsView,
  profile: ProfileView,
  report: ReportView,
};
const View = VIEWS[index.view];
keepScrollPosition();
render(<View />, document.getElementById("page") as HTMLElement);
