"""The user's Python files: hooks, model files and Kubernetes cluster specs.

`loading` runs one, `bundle` carries one to other machines, and `errors` shows how one failed.
`elasticdl` gives a file that was written for ElasticDL the names that it imports.
"""

from dataprep.runtime.userfile.bundle import Bundle
from dataprep.runtime.userfile.errors import UserCodeError, is_users_code, user_error
from dataprep.runtime.userfile.loading import load_user_file

__all__ = ["Bundle", "UserCodeError", "is_users_code", "load_user_file", "user_error"]
