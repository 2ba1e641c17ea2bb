# There is no `nav`: MkDocs builds it from the folders under docs/.
site_name: torch-metaltile
site_description: Fused LLM kernels for PyTorch, written once in Metal, for MPS, CUDA and CPUs
theme:
  name: readthedocs  # its wide tables scroll
# So that a page and a folder may share a name, and the site opens from disk.
use_directory_urls: false
validation:
  links:
    anchors: warn
