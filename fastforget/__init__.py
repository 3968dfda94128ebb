from fastforget import triggers
from fastforget.ops.project_smooth import project_smooth
