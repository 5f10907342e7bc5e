"""The private parts of torch that the ops need."""

from operator import attrgetter

import torch

# The multi-tensor operators are documented, but under these names.
copy_all_, lerp_all_ = torch._foreach_copy_, torch._foreach_lerp_

# Nothing else tells whether a tensor has been written to.
version_of = attrgetter("_version")

# The library through which the symbols of the torch in use are found.
TORCH_LIBRARY = torch._C.__file__
