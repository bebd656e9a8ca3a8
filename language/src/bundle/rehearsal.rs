//! Renders a short conversation as LiteRT-LM would, to find out before an app does whether a template works.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Rest, Value};
use minijinja::{Environment, ErrorKind, context};

const QUESTION: &str = "The first question";
pub(super) const ANSWER: &str = "The first answer";
pub(super) const NEXT_QUESTION: &str = "The question that has not been asked yet";
const MOST_STEPS: u64 = 1_000_000;

/// A conversation after its first answer, and after the next question.
pub(super) struct Rehearsal {
    pub answered: String,
    pub asked_again: String,
}

impl Rehearsal {
    /// The error says what went wrong.
    pub fn of(template: &str) -> Result<Self, String> {
        let turns = [("user", QUESTION), ("assistant", ANSWER), ("user", NEXT_QUESTION)];
        let render = |turns: &[(&str, &str)], add_generation_prompt: bool| {
            let message =
                |&(role, text): &(&str, &str)| context! { role, content => vec![context! { type => "text", text }] };
            let (messages, tools) = (Vec::from_iter(turns.iter().map(message)), Vec::<Value>::new());
            environment().render_str(template, context! { messages, tools, add_generation_prompt })
        };
        let cause = |error: minijinja::Error| error.detail().map_or(error.to_string(), str::to_owned);
        // A template may refuse a system message, but not trip over one.
        if let Err(error) = render(&[("system", "The instructions"), turns[0]], true)
            && error.kind() != ErrorKind::InvalidOperation
        {
            return Err(cause(error));
        }
        let (answered, asked_again) =
            (render(&turns[..2], false).map_err(cause)?, render(&turns, true).map_err(cause)?);
        let rehearsal = Self { answered, asked_again };
        match turns.iter().find(|(_, text)| !rehearsal.asked_again.contains(text)) {
            Some((role, _)) => Err(format!("it leaves out what the {role} says")),
            None => Ok(rehearsal),
        }
    }

    pub fn keeps_earlier_turns(&self) -> bool {
        self.asked_again.starts_with(&self.answered)
    }
}

/// With what LiteRT-LM adds to MiniJinja. Each gives what it does for the texts above, which have nothing to split or strip.
fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_fuel(Some(MOST_STEPS));
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.add_function("strftime_now", |format: String| format);
    environment.add_function("raise_exception", |message: String| {
        Err::<Value, _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
    });
    environment.add_filter("lstrip", |text: String, _: Rest<Value>| text.trim_start().to_owned());
    environment.add_filter("rstrip", |text: String, _: Rest<Value>| text.trim_end().to_owned());
    environment.set_unknown_method_callback(|_, receiver, method, _| match method {
        "startswith" | "endswith" => Ok(false.into()),
        "strip" | "lstrip" | "rstrip" | "replace" | "join" => Ok(receiver.clone()),
        "split" => Ok(vec![receiver.clone()].into()),
        "items" => Ok(Vec::<Value>::new().into()),
        _ => Err(ErrorKind::UnknownMethod.into()),
    });
    environment
}
