//! The report as one page that needs no network. The template escapes all that it is given, and the
//! script sets only text, so a name from a model never becomes markup.

use askama::Template;
use indicatif::DecimalBytes;

use super::text::{decibels, percent};
use super::verdict::{GOOD_SQNR, POOR_SQNR};
use super::{Language, Report};
use crate::{Inspection, Port};

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    report: &'a Report,
}

impl Report {
    /// The report as one HTML file that works offline. Its charts need [`Report::layers`].
    pub fn to_html(&self) -> String {
        Page { report: self }.to_string()
    }
}

impl Page<'_> {
    const STYLE: &'static str = include_str!("page.css");
    const SCRIPT: &'static str = include_str!("page.js");

    /// Of classes, and of flipped samples.
    const MOST_ROWS: usize = 1000;

    fn ports(&self) -> impl Iterator<Item = (&'static str, &Port)> {
        let Inspection { inputs, outputs, .. } = &self.report.converted;
        inputs.iter().map(|port| ("Feeds", port)).chain(outputs.iter().map(|port| ("Gets", port)))
    }

    fn graded_language(&self) -> Option<(&Language, &'static str)> {
        self.report.language.as_ref().and_then(|language| Some((language, language.grade()?)))
    }

    fn percent(&self, share: &f64) -> String {
        percent(*share)
    }

    fn layers_json(&self) -> String {
        serde_json::json!(self.report.layers).to_string()
    }

    fn file_name<'m>(&self, model: &'m Inspection) -> &'m str {
        model.name().trim_end_matches(['/', '\\']).rsplit(['/', '\\']).next().unwrap_or_default()
    }

    /// The class that colours a figure, which is also the verdict's word.
    fn grade(&self, sqnr: &f64) -> &'static str {
        match *sqnr {
            GOOD_SQNR.. => "good",
            POOR_SQNR.. => "fair",
            _ => "poor",
        }
    }

    fn decibels(&self, sqnr: &f64) -> String {
        decibels(*sqnr)
    }

    fn any_percent(&self, share: &Option<f64>) -> String {
        share.map_or("–".into(), percent)
    }

    /// The error's size as a share of the signal's.
    fn relative_error(&self, sqnr: &f64) -> String {
        if *sqnr < 0.0 { "over 100%".to_owned() } else { percent(10f64.powf(-sqnr / 20.0)) }
    }

    fn bytes(&self, bytes: &u64) -> String {
        DecimalBytes(*bytes).to_string()
    }

    fn count(&self, count: &u64) -> String {
        let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
        let unit = units.into_iter().find(|(size, _)| *count as f64 >= *size);
        unit.map_or(count.to_string(), |(size, name)| format!("{:.1} {name}", *count as f64 / size))
    }

    fn has_classes(&self) -> bool {
        self.report.outputs.iter().any(|output| output.top1_agreement.is_some())
    }
}
