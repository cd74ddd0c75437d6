site_name: jaxspec
nav:
  - index.md
  - Using it: [exact.md, accuracy.md, speed.md, operators.md, optimization.md, products.md, spectrum.md, scaling.md, migrating.md]
  - Applications: [gaussian-processes.md, completion.md, applications.md, data.md]
  - Inside: [method.md, architecture.md, benchmarks.md]
  - reference.md
markdown_extensions: [tables, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_source: false, members_order: source}
