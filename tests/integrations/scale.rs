//! Many nodes and tasks against one origin.
