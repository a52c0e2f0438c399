"""What ElasticDL's model files import, on top of ours.

`dataprep.runtime.userfile.elasticdl` maps ElasticDL's import paths to these modules. `custom`
goes the other way: it serves a file's `custom_data_reader` as one of our readers.
"""
