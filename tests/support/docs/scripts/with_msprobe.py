"""The same training, written for msprobe. Its arguments may name a task and a folder."""

import json
import os
import sys
from pathlib import Path

from msprobe.pytorch import PrecisionDebugger, TrainerMon
from training import loader, model, optimizer, train

task, folder = sys.argv[2:] if sys.argv[1:2] == ["--task"] else ("statistics", "dump")
if task == "monitor":
    alert = {
        "rules": [{"rule_name": "AnomalyTurbulence", "args": {"threshold": 0.01}}],
        "dump": True,
    }
    config = {"wg_distribution": True, "ops": ["norm"], "format": "csv", "alert": alert}
else:
    config = {"task": task, "level": "L0", "dump_path": folder, task: {}}
Path("config.json").write_text(json.dumps(config))

if task == "monitor":
    os.environ["MONITOR_OUTPUT_DIR"] = folder
    TrainerMon("config.json").set_monitor(model, optimizer)
elif task == "grad_probe":
    PrecisionDebugger("config.json").monitor(model)
else:
    debugger = PrecisionDebugger("config.json")
for batch in loader:
    if task == "statistics":
        debugger.start(model)
    train(batch)
    if task == "statistics":
        debugger.stop()
        debugger.step()
