"""Execute the notebooks that are named, and store their outputs without timestamps or progress bars."""

import os
import sys

import nbclient
import nbformat

if __name__ == "__main__":
    os.environ["TQDM_DISABLE"] = "1"
    for path in sys.argv[1:]:
        notebook = nbformat.read(path, as_version=4)
        nbclient.execute(notebook, record_timing=False, coalesce_streams=True)
        notebook.metadata.language_info = {"name": "python"}
        nbformat.write(notebook, path)
