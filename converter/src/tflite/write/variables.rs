//! The state that a model keeps, as resource variables: read when a call begins, and assigned when it ends.

use quantize_graph::{Result, State, Trace};
use quantize_schemas::tflite::{BuiltinOptions, TensorType};
use quantize_targets::RuntimeVersion;

use super::form::table;
use super::{Operator, Writer};

impl Writer<'_> {
    /// Returns their handles.
    pub(super) fn read_variables(&mut self) -> Result<Vec<i32>> {
        let graph = self.graph;
        if graph.kept_states().next().is_none() {
            return Ok(Vec::new());
        }
        self.runtime = self.runtime.max(RuntimeVersion::VARIABLES);
        let init_subgraph_index = self.inner_subgraph("initializer", |writer| {
            for state in graph.kept_states() {
                let inputs =
                    vec![writer.handle(state), writer.extra_constant("state/initial", &graph.initial_value(state))?];
                writer.push_glue(Operator { name: "ASSIGN_VARIABLE", inputs, ..Operator::default() });
            }
            Ok([Vec::new(), Vec::new()])
        })?;
        let options = Some(table!(CallOnceOptions { init_subgraph_index }));
        self.push_glue(Operator { name: "CALL_ONCE", options, ..Operator::default() });
        let read = |state: &State| {
            let (handle, outputs) = (self.handle(state), vec![self.tensor(graph.inputs()[state.input].value)?]);
            self.push_glue(Operator { name: "READ_VARIABLE", inputs: vec![handle], outputs, ..Operator::default() });
            Ok(handle)
        };
        graph.kept_states().map(read).collect()
    }

    pub(super) fn assign_variables(&mut self, handles: &[i32]) -> Result<()> {
        for (state, &handle) in self.graph.kept_states().zip(handles) {
            let inputs = vec![handle, self.tensor(self.graph.outputs()[state.output].value)?];
            self.push_glue(Operator { name: "ASSIGN_VARIABLE", inputs, ..Operator::default() });
        }
        Ok(())
    }

    fn handle(&mut self, state: &State) -> i32 {
        let name = self.names.of_extra("state/handle");
        let handle = self.subgraph.tensors.opaque(&mut self.builder, &name, &[], TensorType::Resource);
        let shared_name = Some(format!("state_{}", state.input - self.graph.visible_inputs().len()));
        let options = Some(table!(VarHandleOptions { container: Some(String::new()), shared_name }));
        self.push_glue(Operator { name: "VAR_HANDLE", outputs: vec![handle], options, ..Operator::default() });
        handle
    }

    fn push_glue(&mut self, operator: Operator) {
        self.push(operator, 1, &Trace::default());
    }
}
