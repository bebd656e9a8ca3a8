use bytes::Bytes;
use itertools::izip;
use planus::{Builder, WriteAsOffset};
use quantize_schemas::model_metadata::{
    Axes, BoxForm, BoxUnit, Boxes, Colours, Content, ContentKind, Extra, File, FileKind, Image, ModelMetadata,
    Normalizing, Segmenter, Step, StepKind, TensorMetadata,
};

use super::{BGR, Meanings, OutputMeaning, Pixels, ROLES, Role, holds_labels, parse};
use crate::Module;
use crate::tflite::entry;

const SEGMENTER: &str = "SEGMENTER_METADATA";
/// The first that knows extras.
const OLDEST_PARSER: &str = "1.5.0";

impl Module {
    pub fn has_metadata(&self) -> bool {
        self.stored_metadata().is_some()
    }

    fn stored_metadata(&self) -> Option<&Bytes> {
        self.metadata.iter().find(|(name, _)| name == entry::MEANINGS).map(|(_, data)| data)
    }

    /// Makes its metadata say what its meanings do. All else that the source's said is kept, but for the extremes of ports
    /// whose type is to change, as `retypes` says.
    pub fn store_meanings(&mut self, retypes: bool) {
        let stored = self.stored_metadata().map(|entry| (parse(entry), Meanings::read(entry, &self.appended_files)));
        let (old, said) = stored.unwrap_or_default();
        let mut metadata = old.clone().unwrap_or_default();
        self.write_into(&mut metadata, &said, retypes);
        let says_nothing = self.meanings.inputs.iter().all(Option::is_none)
            && self.meanings.outputs.iter().all(|it| *it == OutputMeaning::default());
        if old.map_or(!says_nothing, |old| old != metadata) {
            self.metadata.retain(|(name, _)| name != entry::MEANINGS);
            self.metadata.push((entry::MEANINGS.to_owned(), identified(&metadata, b"M001").into()));
        }
    }

    fn write_into(&mut self, metadata: &mut ModelMetadata, said: &Meanings, retypes: bool) {
        let subgraphs = metadata.subgraphs.get_or_insert_default();
        subgraphs.resize(subgraphs.len().max(1), Default::default());
        let (main, graph) = (&mut subgraphs[0], &self.graph);
        for (tensors, ports) in
            [(&mut main.inputs, graph.visible_inputs()), (&mut main.outputs, graph.visible_outputs())]
        {
            let tensors = tensors.get_or_insert_default();
            let named = ports.iter().skip(tensors.len()).map(|port| Some(port.name.clone()));
            tensors.extend(named.map(|name| TensorMetadata { name, ..Default::default() }));
            tensors.iter_mut().filter(|_| retypes).for_each(|tensor| tensor.extremes = None);
        }
        for (place, (tensor, pixels, port)) in
            izip!(main.inputs.iter_mut().flatten(), &self.meanings.inputs, graph.inputs()).enumerate()
        {
            if let Some(pixels) = pixels.as_ref().filter(|_| said.inputs.get(place) != Some(pixels)) {
                describe_image(tensor, pixels, graph.shape(port.value));
            }
        }
        for (place, (tensor, meaning)) in izip!(main.outputs.iter_mut().flatten(), &self.meanings.outputs).enumerate() {
            let said = said.outputs.get(place).cloned().unwrap_or_default();
            if let Some(role) = meaning.role.filter(|_| meaning.role != said.role) {
                describe_role(tensor, role);
            }
            if meaning.class_names != said.class_names {
                attach_labels(tensor, meaning, format!("labels_{place}.txt"), &mut self.appended_files);
            }
        }
        if let Some(activation) = self.meanings.mask_activation
            && !main.extras.iter().flatten().any(|extra| extra.name.as_deref() == Some(SEGMENTER))
        {
            let options = identified(&Segmenter { activation, oldest_parser: Some("1.0.0".to_owned()) }, b"V001");
            main.extras.get_or_insert_default().push(Extra { name: Some(SEGMENTER.to_owned()), data: Some(options) });
            metadata.oldest_parser = Some(OLDEST_PARSER.to_owned());
        }
    }
}

fn describe_image(tensor: &mut TensorMetadata, Pixels { normalization, is_bgr }: &Pixels, shape: &[usize]) {
    let colours = match shape {
        [_, _, _, 3] if !is_bgr => Colours::Rgb,
        [_, _, _, 1] => Colours::Grey,
        _ => Colours::Unknown,
    };
    let kind = Some(ContentKind::Image(Box::new(Image { colours, usual_size: None })));
    let step = Normalizing { mean: Some(normalization.mean.clone()), std: Some(normalization.std.clone()) };
    *tensor = TensorMetadata {
        name: tensor.name.take(),
        description: is_bgr.then(|| BGR.to_owned()),
        content: Some(Box::new(Content { kind, axes: None })),
        steps: Some(vec![Step { kind: Some(StepKind::Normalizing(Box::new(step))) }]),
        ..Default::default()
    };
}

fn describe_role(tensor: &mut TensorMetadata, role: Role) {
    let features = ContentKind::Features(Box::default());
    let (kind, axes) = match role {
        Role::Boxes => {
            let boxes = Boxes { order: Some(vec![1, 0, 3, 2]), form: BoxForm::Edges, unit: BoxUnit::Share };
            (ContentKind::Boxes(Box::new(boxes)), Some([2, 2]))
        }
        Role::Masks => (ContentKind::Image(Box::new(Image { colours: Colours::Grey, usual_size: None })), Some([1, 2])),
        Role::Classes | Role::Scores => (features, Some([2, 2])),
        Role::Probabilities | Role::Embedding | Role::Count => (features, None),
    };
    let axes = axes.map(|[first, last]| Box::new(Axes { first, last }));
    (tensor.name, tensor.content) =
        (Some(ROLES.write(role).to_owned()), Some(Box::new(Content { kind: Some(kind), axes })));
}

fn attach_labels(tensor: &mut TensorMetadata, meaning: &OutputMeaning, name: String, files: &mut Vec<(String, Bytes)>) {
    let kind = if meaning.role == Some(Role::Classes) { FileKind::ValueLabels } else { FileKind::AxisLabels };
    let attached = tensor.files.get_or_insert_default();
    attached.retain(|file| !holds_labels(file.kind));
    attached.push(File { name: Some(name.clone()), kind, ..Default::default() });
    files.retain(|(other, _)| *other != name);
    files.push((name, (meaning.class_names.join("\n") + "\n").into()));
}

/// planus misplaces a file identifier, so the header is ours. It keeps every alignment.
fn identified<T>(root: impl WriteAsOffset<T>, identifier: &[u8; 4]) -> Vec<u8> {
    const HEADER: u32 = 8;
    let mut builder = Builder::new();
    let tables = builder.finish(root, None);
    let offset = u32::from_le_bytes([tables[0], tables[1], tables[2], tables[3]]) + HEADER;
    [&offset.to_le_bytes()[..], identifier, tables].concat()
}
