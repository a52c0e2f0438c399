def prepare_data(file, filename):
    return {"name": filename, "data": file.read(), "label": int(filename.split("/")[-2])}
