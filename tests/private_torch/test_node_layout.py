"""The experiment that finds where a node keeps its hooks."""

from gradwire._torch import node_layout


def test_a_pointer_to_a_nodes_neighbour_is_passed_over(monkeypatch):
    expected = node_layout.calibrate()
    read_words = node_layout.try_words
    first_word = object.__basicsize__

    def find_node(make, size, *known, find=node_layout._find_node):
        nodes = []

        def remember():
            nodes.append((tensor := make()).grad_fn)
            return tensor

        def words(address, count):
            # The first word of a Python node's object now points just before the node.
            if isinstance(nodes[-1], node_layout._Probe._backward_cls):
                start = id(nodes[-1])
                if address == start + first_word:
                    return [read_words(start + expected.node_in_python, 1)[0] - 16]
            return read_words(address, count)

        monkeypatch.setattr(node_layout, "try_words", words)
        return find(remember, size, *known)

    monkeypatch.setattr(node_layout, "_find_node", find_node)
    assert node_layout._experiment() == expected
