"""Why a run fails, from its episodes and metrics. Nothing here loads torch.

`diagnosis` drives it. A log's episodes stream through the `tallies`, which with its metrics make the
`run_stats`. Each of the `detectors` reads those, `advice` puts its fix in the framework's own settings, and
`chains` orders the findings from cause to effect.
"""

from sapwood.core.finding import Example, Finding
from sapwood.doctor.diagnosis import Diagnosis, NotChecked, diagnose

__all__ = ["Diagnosis", "Example", "Finding", "NotChecked", "diagnose"]
