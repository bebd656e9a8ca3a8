//! Works out the Python expressions in which an archive states its open sizes, and the conditions on them. Sizes are
//! SymPy's calls, such as `Mul(Integer(2), Symbol('s7', positive=True))`, and conditions have operators too.

use std::collections::HashMap;

const MAX_DEPTH: usize = 100;

/// From the loosest to the tightest. Of two that begin alike, the longer comes first.
const LEVELS: [&[&str]; 6] =
    [&["or"], &["and"], &["==", "!=", "<=", ">=", "<", ">"], &["+", "-"], &["//", "*", "/", "%"], &["**"]];
const COMPARISONS: usize = 2;
const POWERS: usize = 5;

/// The sizes that symbols stand for.
pub(super) type Symbols = HashMap<String, usize>;

/// Truth is 1. There is no value if a symbol or a function is unknown.
pub(super) fn evaluate(text: &str, symbols: &Symbols) -> Option<f64> {
    let mut parser = Parser { rest: text, symbols, depth: 0 };
    parser.level(0).filter(|_| parser.rest.trim().is_empty())
}

pub(super) fn symbols_in(text: &str) -> impl Iterator<Item = &str> {
    text.split("Symbol('").skip(1).filter_map(|rest| Some(rest.split_once('\'')?.0))
}

/// The name of the symbol that `text` is, if it is nothing more.
pub(super) fn lone_symbol(text: &str) -> Option<&str> {
    symbols_in(text).next().filter(|_| text.starts_with("Symbol(") && text.matches('(').count() == 1)
}

/// Python's operators and SymPy's functions, by their names in either.
pub(super) fn apply(function: &str, operands: &[f64]) -> Option<f64> {
    let truth = |holds: bool| f64::from(u8::from(holds));
    Some(match (function, operands) {
        ("+" | "add" | "Add" | "sym_sum", _) => operands.iter().sum(),
        ("*" | "mul" | "Mul", _) => operands.iter().product(),
        ("-" | "sub", [a, b]) => a - b,
        ("neg", [a]) => -a,
        ("/" | "truediv" | "Rational" | "IntTrueDiv" | "FloatTrueDiv", [a, b]) => a / b,
        ("//" | "floordiv" | "FloorDiv" | "CleanDiv", [a, b]) => (a / b).floor(),
        ("CeilDiv", [a, b]) => (a / b).ceil(),
        ("%" | "mod" | "Mod" | "PythonMod", [a, b]) => a - b * (a / b).floor(),
        ("**" | "pow" | "Pow" | "PowByNatural" | "FloatPow", [a, b]) => a.powf(*b),
        ("max" | "Max" | "sym_max", _) => operands.iter().copied().reduce(f64::max)?,
        ("min" | "Min" | "sym_min", _) => operands.iter().copied().reduce(f64::min)?,
        ("floor" | "FloorToInt", [a]) => a.floor(),
        ("ceil" | "ceiling" | "CeilToInt", [a]) => a.ceil(),
        ("int" | "trunc" | "sym_int" | "TruncToInt", [a]) => a.trunc(),
        ("round" | "RoundToInt", [a]) => a.round_ties_even(),
        ("abs" | "Abs", [a]) => a.abs(),
        ("sqrt" | "_sym_sqrt" | "sym_sqrt" | "OpaqueUnaryFn_sqrt", [a]) => a.sqrt(),
        ("pos" | "float" | "sym_float" | "Integer" | "Float" | "ToFloat", [a]) => *a,
        ("==" | "eq", [a, b]) => truth(a == b),
        ("!=" | "ne", [a, b]) => truth(a != b),
        ("<" | "lt", [a, b]) => truth(a < b),
        ("<=" | "le", [a, b]) => truth(a <= b),
        (">" | "gt", [a, b]) => truth(a > b),
        (">=" | "ge", [a, b]) => truth(a >= b),
        ("and" | "and_", [a, b]) => truth(*a != 0.0 && *b != 0.0),
        ("or" | "or_", [a, b]) => truth(*a != 0.0 || *b != 0.0),
        ("not" | "not_" | "sym_not", [a]) => truth(*a == 0.0),
        ("sym_ite", [condition, a, b]) => *if *condition != 0.0 { a } else { b },
        _ => return None,
    })
}

struct Parser<'a> {
    rest: &'a str,
    symbols: &'a Symbols,
    depth: usize,
}

impl<'a> Parser<'a> {
    fn level(&mut self, level: usize) -> Option<f64> {
        let Some(operators) = LEVELS.get(level) else { return self.atom() };
        if level == COMPARISONS && self.eat("not ") {
            return apply("not", &[self.nested(level)?]);
        }
        if level == POWERS && self.eat("-") {
            return Some(-self.nested(level)?);
        }
        let (mut left, mut chain_holds) = (self.level(level + 1)?, None);
        while let Some(operator) = operators.iter().find(|operator| self.eat(operator)) {
            let right = if level == POWERS { self.nested(level)? } else { self.level(level + 1)? };
            let result = apply(operator, &[left, right])?;
            // `a < b < c` compares `b` twice.
            (left, chain_holds) =
                if level == COMPARISONS { (right, Some(chain_holds.unwrap_or(1.0) * result)) } else { (result, None) };
        }
        chain_holds.or(Some(left))
    }

    fn nested(&mut self, level: usize) -> Option<f64> {
        self.depth += 1;
        let value = if self.depth <= MAX_DEPTH { self.level(level) } else { None };
        self.depth -= 1;
        value
    }

    fn atom(&mut self) -> Option<f64> {
        if self.eat("(") {
            return self.nested(0).filter(|_| self.eat(")"));
        }
        if self.eat("'") {
            return self.until('\'')?.parse().ok();
        }
        let word = self.word();
        if !self.eat("(") {
            return match word {
                "True" => Some(1.0),
                "False" => Some(0.0),
                number => number.parse().ok(),
            };
        }
        if word == "Symbol" {
            let name = self.until(')')?.split('\'').nth(1)?;
            return self.symbols.get(name).map(|&size| size as f64);
        }
        let mut operands = vec![self.nested(0)?];
        while !self.eat(")") {
            if self.eat(", precision=") {
                self.word();
            } else {
                operands.push(self.eat(",").then(|| self.nested(0))??);
            }
        }
        apply(word.rsplit('.').next()?, &operands)
    }

    /// A number, or a name with its modules.
    fn word(&mut self) -> &'a str {
        let text = self.rest.trim_start();
        let end =
            text.find(|letter: char| !letter.is_ascii_alphanumeric() && !"_.".contains(letter)).unwrap_or(text.len());
        let word;
        (word, self.rest) = text.split_at(end);
        word
    }

    fn until(&mut self, end: char) -> Option<&'a str> {
        let before;
        (before, self.rest) = self.rest.split_once(end)?;
        Some(before)
    }

    fn eat(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expressions_have_the_values_that_python_gives_them() {
        let symbols = Symbols::from([("s7".to_owned(), 9)]);
        let cases = [
            (
                "Add(FloorDiv(Add(Symbol('s7', positive=True, integer=True), Integer(-1)), Integer(2)), Integer(1))",
                Some(5.0),
            ),
            ("TruncToInt(Mul(Float('0.5', precision=53), ToFloat(Symbol('s7'))))", Some(4.0)),
            ("(1 + (((-1) + 224) // 32)) != 1", Some(1.0)),
            ("-7 // 2 * 3 + -7 % 4", Some(-11.0)),
            ("-2 ** 2 + 2 ** 3 ** 2", Some(508.0)),
            ("3 < 5 < 4", Some(0.0)),
            ("not 1 == 2 and (0 or max(1, math.floor(7 / 2)) >= 3)", Some(1.0)),
            ("Symbol('s8')", None),
            ("len(1)", None),
            ("1 +", None),
        ];
        for (text, value) in cases {
            assert_eq!(evaluate(text, &symbols), value, "{text}");
        }
        assert_eq!(evaluate(&"(".repeat(100_000), &symbols), None);
    }
}
