"""Operations on Arrow arrays that pyarrow lacks: views of their buffers, and exact casts."""
