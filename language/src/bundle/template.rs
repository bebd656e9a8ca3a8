//! Makes a model's chat template work as LiteRT-LM calls it.
//!
//! | | `transformers` | LiteRT-LM |
//! |---|---|---|
//! | A message's content | A string | A list of parts |
//! | No tools | None | Undefined, or an empty list |
//! | Special tokens | By name | None, and it adds the start token itself |
//! | Earlier turns | May change | Must stay as they were rendered, since they are in the cache |
//! | Engine | Jinja | MiniJinja, with a few of Python's methods |

use quantize_graph::{Error, Result};
use regex::{Captures, Regex};
use serde_json::json;

use super::rehearsal::{ANSWER, NEXT_QUESTION, Rehearsal};

/// For a model that was not tuned to chat: it goes on from the text.
pub(super) const PLAIN: &str = "{%- for message in messages -%}{{ message.content }}{%- endfor -%}";

/// Comes before the model's own template.
const PROLOGUE: &str = r#"{%- set joined = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- if message.content is sequence and message.content is not string -%}
    {%- set whole = namespace(text="") -%}
    {%- for part in message.content -%}
      {%- set whole.text = whole.text ~ (part.text if part.text is defined else part.response | default(part) | tojson) -%}
    {%- endfor -%}
    {%- set joined.messages = joined.messages + [dict(message, content=whole.text)] -%}
  {%- else -%}
    {%- set joined.messages = joined.messages + [message] -%}
  {%- endif -%}
{%- endfor -%}
{%- set is_answered = messages and messages[-1].role == "assistant" and not add_generation_prompt -%}
{%- set looks_ahead = is_answered and next_turn -%}
{%- set messages = joined.messages + ([{"role": "user", "content": next_question}] if looks_ahead else []) -%}
{%- set tools = tools or none -%}
{% set chat %}{{ '' }}"#;

/// Comes after it. The empty expressions keep our tags from eating white space at its ends. The model never makes what
/// follows its stop token, so that is left for the next turn to add.
const EPILOGUE: &str = r#"{{ '' }}{% endset %}
{%- set chat = chat | split(next_turn) | first if looks_ahead else chat -%}
{%- set chat = chat | rstrip if is_answered else chat -%}
{{ chat[start_token | length:] if chat is startingwith(start_token) else chat }}"#;

const STRING: &str = r#"(?s:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')"#;

/// What LiteRT-LM lacks, and what it has in its place.
const RESPELLINGS: [(&str, &str); 8] = [
    // These only mark what is trained on.
    (r"\{%(-?)\s*(?:end)?generation\s*(-?)%\}", "{%$1 if true %}{% endif $2%}"),
    (r#"\.get\(\s*('[^']*'|"[^"]*")\s*\)"#, "[$1]|default(none)"),
    (r#"\.get\(\s*('[^']*'|"[^"]*")\s*,([^()]*)\)"#, "[$1]|default($2)"),
    (r"\.(upper|lower|title|capitalize)\(\)", "|$1"),
    (r"\.strip\(\)", "|trim"),
    (r"\btojson\([^()]*\)", "tojson"),
    // Its own test of that name does not hold for none.
    (r"\bis\s+none\b", "== none"),
    (r"\bis\s+not\s+none\b", "!= none"),
];

/// Changes only code: what is inside a tag, and outside a string.
fn respelled(template: &str) -> String {
    let regex = |pattern: &str| Regex::new(pattern).expect("the pattern is valid");
    let tag = regex(&format!(r#"\{{[{{%](?:{STRING}|[^"'])*?[%}}]\}}"#));
    RESPELLINGS.into_iter().fold(template.to_owned(), |template, (pattern, replacement)| {
        let string_or_pattern = regex(&format!("{STRING}|{pattern}"));
        let respell = |found: &Captures<'_>| {
            let mut text = String::new();
            found.expand(if found[0].starts_with(['"', '\'']) { "$0" } else { replacement }, &mut text);
            text
        };
        tag.replace_all(&template, |tag: &Captures<'_>| string_or_pattern.replace_all(&tag[0], respell).into_owned())
            .into_owned()
    })
}

pub(super) struct Adapted {
    pub template: String,
    /// Whether the model's own begins with the start token, which this one leaves out.
    pub had_start: bool,
}

/// `tokens` are the names and the texts of the special ones, and `start` is the text of the start token.
pub(super) fn adapt(own: &str, tokens: &[(&str, &str)], start: Option<&str>) -> Result<Adapted> {
    // Jinja drops the newline that ends a file.
    let own = respelled(own.strip_suffix('\n').unwrap_or(own));
    let wrapped = |start: Option<&str>, next_turn: &str| {
        let ours = [("start_token", start.unwrap_or("")), ("next_question", NEXT_QUESTION), ("next_turn", next_turn)];
        let definitions =
            tokens.iter().chain(&ours).map(|(name, text)| format!("{{%- set {name} = {} -%}}\n", json!(text)));
        definitions.collect::<String>() + PROLOGUE + &own + EPILOGUE
    };
    let rehearsal = Rehearsal::of(&wrapped(None, "")).map_err(failure)?;
    let start = start.filter(|start| rehearsal.answered.starts_with(start));
    let next_turn = if rehearsal.keeps_earlier_turns() { None } else { next_turn(&rehearsal) };
    let template = wrapped(start, next_turn.unwrap_or(""));
    if !Rehearsal::of(&template).map_err(failure)?.keeps_earlier_turns() {
        return Err(failure("it rewrites earlier turns".to_owned()));
    }
    Ok(Adapted { template, had_start: start.is_some() })
}

/// Some templates give the last answer a form that it loses later, as Qwen 3's adds empty thoughts. Then another question is
/// rendered after it, and cut off again. This is that question, with what opens its turn.
fn next_turn(Rehearsal { answered, asked_again }: &Rehearsal) -> Option<&str> {
    let closing = answered.rsplit_once(ANSWER)?.1;
    let rest = asked_again.rsplit_once(ANSWER)?.1.strip_prefix(closing)?;
    Some(&rest[..rest.find(NEXT_QUESTION)? + NEXT_QUESTION.len()])
}

fn failure(cause: String) -> Error {
    Error::unsupported(format!("the chat template would fail in LiteRT-LM: {cause}"))
        .help("put a simpler one in the folder, as chat_template.jinja, or write the model alone, as a .tflite")
}
