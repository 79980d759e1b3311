"""The graph: values, nodes, symbolic shapes, operators and their schemas, the builder, and the graph as text."""
