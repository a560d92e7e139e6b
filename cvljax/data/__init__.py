"""File readers and generated data. Nothing here is public: tasks reach it through `--data`."""
