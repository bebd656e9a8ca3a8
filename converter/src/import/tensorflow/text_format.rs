//! Turns protobuf text into the binary form, skipping the fields that our schemas leave out.
//!
//! Library parsers refuse such fields, and every TensorFlow release adds some.

use prost::encoding::{self, WireType};
use prost_reflect::{DescriptorPool, FieldDescriptor, Kind, MessageDescriptor};
use quantize_graph::{Error, Result};

const MAX_NESTING: usize = 64;

pub(super) fn to_binary(text: &[u8], message: &str) -> Result<Vec<u8>> {
    let schema = DescriptorPool::decode(quantize_schemas::PROTOBUF_DESCRIPTORS)
        .ok()
        .and_then(|pool| pool.get_message_by_name(message))
        .ok_or_else(|| Error::internal(format!("there is no schema for {message}")))?;
    let mut parser = Parser { rest: text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text) };
    parser.message(Some(&schema), None, 0).map_err(|problem| {
        let line = 1 + text[..text.len() - parser.rest.len()].iter().filter(|&&byte| byte == b'\n').count();
        Error::model(format!("line {line}: {problem}"))
    })
}

type Parsed<T> = std::result::Result<T, String>;

struct Parser<'t> {
    rest: &'t [u8],
}

impl<'t> Parser<'t> {
    /// The fields up to `closer`, or up to the end of the text. Without a schema they are only skipped.
    fn message(&mut self, schema: Option<&MessageDescriptor>, closer: Option<u8>, depth: usize) -> Parsed<Vec<u8>> {
        if depth > MAX_NESTING {
            return Err(format!("messages nest more than {MAX_NESTING} deep"));
        }
        let mut binary = Vec::new();
        while !closer.map_or(self.peek().is_none(), |closer| self.eat(closer)) {
            let name = self.field_name()?;
            let field = schema.and_then(|schema| schema.get_field_by_name(name));
            self.eat(b':');
            if self.eat(b'[') {
                while !self.eat(b']') {
                    self.value(field.as_ref(), &mut binary, depth)?;
                    self.eat(b',');
                }
            } else {
                self.value(field.as_ref(), &mut binary, depth)?;
            }
            let _ = self.eat(b',') || self.eat(b';');
        }
        Ok(binary)
    }

    /// Extensions, whose names are in brackets, come back as the empty name.
    fn field_name(&mut self) -> Parsed<&'t str> {
        if !self.eat(b'[') {
            return self.word();
        }
        self.take_while(|byte| byte != b']');
        if self.eat(b']') { Ok("") } else { Err(self.unexpected()) }
    }

    fn value(&mut self, field: Option<&FieldDescriptor>, binary: &mut Vec<u8>, depth: usize) -> Parsed<()> {
        let kind = field.map(FieldDescriptor::kind);
        let (payload, fits) = match self.peek() {
            Some(opener @ (b'{' | b'<')) => {
                self.eat(opener);
                let schema = kind.as_ref().and_then(Kind::as_message);
                let closer = if opener == b'{' { b'}' } else { b'>' };
                (self.message(schema, Some(closer), depth + 1)?, schema.is_some())
            }
            Some(b'"' | b'\'') => (self.string()?, matches!(kind, Some(Kind::String | Kind::Bytes))),
            _ => {
                let word = self.word()?;
                let Some(field) = field else { return Ok(()) };
                return encode_word(word, field, binary).ok_or_else(|| format!("{} cannot be {word}", field.name()));
            }
        };
        match field {
            Some(field) if fits => {
                encoding::encode_key(field.number(), WireType::LengthDelimited, binary);
                encoding::encode_varint(payload.len() as u64, binary);
                binary.extend(payload);
                Ok(())
            }
            Some(field) => Err(format!("{} has a value of the wrong kind", field.name())),
            None => Ok(()),
        }
    }

    /// Adjacent quoted strings, joined.
    fn string(&mut self) -> Parsed<Vec<u8>> {
        let mut bytes = Vec::new();
        while let Some(quote @ (b'"' | b'\'')) = self.peek() {
            self.eat(quote);
            loop {
                match self.next()? {
                    b'\\' => self.escape(&mut bytes)?,
                    byte if byte == quote => break,
                    byte => bytes.push(byte),
                }
            }
        }
        Ok(bytes)
    }

    fn escape(&mut self, bytes: &mut Vec<u8>) -> Parsed<()> {
        if let Some(code) = self.digits(8, 3) {
            bytes.push(code as u8);
            return Ok(());
        }
        let malformed = || "a string has a malformed escape".to_owned();
        match self.next()? {
            b'x' | b'X' => bytes.push(self.digits(16, 2).ok_or_else(malformed)? as u8),
            letter @ (b'u' | b'U') => {
                let code = self.digits(16, if letter == b'u' { 4 } else { 8 });
                bytes.extend(code.and_then(char::from_u32).ok_or_else(malformed)?.to_string().bytes());
            }
            // These letters stand for the control characters from 7 on.
            letter => {
                bytes.push(b"abtnvfr".iter().position(|&known| known == letter).map_or(letter, |at| at as u8 + 7))
            }
        }
        Ok(())
    }

    fn digits(&mut self, radix: u32, most: usize) -> Option<u32> {
        let digits = self.rest.iter().take(most).map_while(|&byte| char::from(byte).to_digit(radix));
        let (count, number) = digits.fold((0, 0), |(count, number), digit| (count + 1, number * radix + digit));
        self.rest = &self.rest[count..];
        (count > 0).then_some(number)
    }

    /// A name or a number.
    fn word(&mut self) -> Parsed<&'t str> {
        self.peek();
        let word = self.take_while(|byte| byte.is_ascii_alphanumeric() || b"_+-.".contains(&byte));
        str::from_utf8(word).ok().filter(|word| !word.is_empty()).ok_or_else(|| self.unexpected())
    }

    fn unexpected(&self) -> String {
        match self.rest.first() {
            Some(byte) => format!("`{}` is out of place", byte.escape_ascii()),
            None => "the text ends too soon".to_owned(),
        }
    }

    fn next(&mut self) -> Parsed<u8> {
        self.rest.split_off_first().copied().ok_or_else(|| self.unexpected())
    }

    /// The next byte after any blanks and comments.
    fn peek(&mut self) -> Option<u8> {
        loop {
            self.rest = self.rest.trim_ascii_start();
            match self.rest.first() {
                Some(b'#') => self.take_while(|byte| byte != b'\n'),
                next => return next.copied(),
            };
        }
    }

    fn eat(&mut self, byte: u8) -> bool {
        self.peek() == Some(byte) && self.next().is_ok()
    }

    fn take_while(&mut self, wanted: impl Fn(u8) -> bool) -> &'t [u8] {
        let (taken, rest) = self.rest.split_at(self.rest.iter().take_while(|&&byte| wanted(byte)).count());
        self.rest = rest;
        taken
    }
}

fn encode_word(word: &str, field: &FieldDescriptor, binary: &mut Vec<u8>) -> Option<()> {
    let tag = field.number();
    let integer = || match word.strip_prefix("0x") {
        Some(digits) => i128::from_str_radix(digits, 16).ok(),
        None => word.parse().ok(),
    };
    let real = || word.parse::<f64>().or_else(|_| word.trim_end_matches(['f', 'F']).parse()).ok();
    match field.kind() {
        Kind::Float => encoding::float::encode(tag, &(real()? as f32), binary),
        Kind::Double => encoding::double::encode(tag, &real()?, binary),
        Kind::Fixed64 => encoding::fixed64::encode(tag, &integer()?.try_into().ok()?, binary),
        Kind::Int32 | Kind::Int64 => encoding::int64::encode(tag, &integer()?.try_into().ok()?, binary),
        Kind::Uint32 | Kind::Uint64 => encoding::uint64::encode(tag, &integer()?.try_into().ok()?, binary),
        Kind::Bool if ["true", "True", "t", "1"].contains(&word) => encoding::bool::encode(tag, &true, binary),
        Kind::Bool if ["false", "False", "f", "0"].contains(&word) => encoding::bool::encode(tag, &false, binary),
        Kind::Enum(values) => {
            // A name that is newer than our schema matters only if the model needs it.
            let number = values.get_value_by_name(word).map(|value| value.number());
            encoding::int32::encode(tag, &number.or(word.parse().ok()).unwrap_or(-1), binary);
        }
        _ => return None,
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use quantize_schemas::tensorflow::{GraphDef, TensorProto};

    use super::super::decode_text;

    #[test]
    fn every_spelling_of_a_value_is_read() {
        let text = r#"dtype: DT_FLOAT  # a comment
            tensor_shape < dim { size: 0x10 }, dim: { size: -1 }; >
            float_val: [1.5f, -inf, 1e-3] bool_val: t
            tensor_content: "\0\101\x42\n" 'c\''"#;
        let tensor: TensorProto = decode_text(text.as_bytes(), "TensorProto", "t").unwrap();
        let sizes: Vec<_> = tensor.tensor_shape.unwrap().dim.iter().map(|dim| dim.size).collect();
        assert_eq!((tensor.dtype, sizes, tensor.bool_val), (1, vec![16, -1], vec![true]));
        assert_eq!(tensor.float_val, [1.5, f32::NEG_INFINITY, 1e-3]);
        assert_eq!(tensor.tensor_content, b"\0AB\nc'"[..]);
    }

    #[test]
    fn unknown_fields_are_skipped() {
        let text = r#"node { device: "}" future { a: [B, 2] [x.y/z] { c: 1 } } name: "kept" }"#;
        let graph: GraphDef = decode_text(text.as_bytes(), "GraphDef", "g").unwrap();
        assert_eq!(graph.node[0].name, "kept");
    }

    #[test]
    fn malformed_text_is_refused_with_its_line() {
        let deep = "a {".repeat(100);
        for (text, problem) in [
            ("node {\n name: \"a", "line 2: the text ends too soon"),
            ("node { name: 3 }", "name cannot be 3"),
            ("node { input: [ }", "`}` is out of place"),
            (&deep, "nest more than"),
        ] {
            let error = decode_text::<GraphDef>(text.as_bytes(), "GraphDef", "g").unwrap_err();
            assert!(error.message.contains(problem), "{error}");
        }
    }
}
