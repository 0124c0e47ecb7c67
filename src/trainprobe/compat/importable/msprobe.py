"""Found by `import msprobe` under `trainprobe run`. It gives way to the package of aliases."""

from trainprobe.compat.aliases import take_over

take_over()
