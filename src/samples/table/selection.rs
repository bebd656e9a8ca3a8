//! Finds the columns that `--columns` names.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use itertools::Itertools;
use quantize_graph::{Error, Result};

use super::heading::Heading;
use crate::samples::spelling::folded;

/// Numbers are headings if all of them are, as over a spectrum, and otherwise places counted from 1.
pub(super) fn find(stated: &[String], heading: &Heading, width: usize) -> Result<Vec<usize>> {
    let mut by_name: HashMap<String, Vec<usize>> = HashMap::new();
    for column in 0..width {
        heading.names(column).map(folded).unique().for_each(|name| by_name.entry(name).or_default().push(column));
    }
    let names = stated.iter().map(|name| name.trim());
    let are_all_headings = names.clone().all(|name| by_name.contains_key(&folded(name)));
    let is_other_place =
        |name: &str| places(name).is_some_and(|places| by_name[&folded(name)] != [places.start().wrapping_sub(1)]);
    let is_place = |name: &str| name.parse().is_ok_and(|place| (1..=width).contains(&place));
    if are_all_headings && names.clone().all(is_place) && names.clone().any(is_other_place) {
        return Err(Error::options("the numbers in --columns could be headings, or places counted from 1")
            .help("write each as a range of places, as in 2-4 or 3-3"));
    }

    let mut columns = Vec::new();
    for name in names {
        match (places(name).filter(|_| !are_all_headings), by_name.get(&folded(name))) {
            (Some(places), _) if *places.start() >= 1 && *places.end() <= width => {
                columns.extend(places.map(|place| place - 1));
            }
            (Some(_), _) => {
                return Err(Error::options(format!("--columns has {name}, but the columns count from 1 to {width}")));
            }
            (None, Some(headed)) => columns.push(only_one(name, headed, heading)?),
            (None, None) => return Err(Error::options(format!("--columns has {name}, but no column is headed so"))),
        }
    }
    Ok(columns)
}

/// `3` or `2-9`.
fn places(name: &str) -> Option<RangeInclusive<usize>> {
    let (first, last) = name.split_once('-').unwrap_or((name, name));
    Some(first.parse().ok()?..=last.parse().ok()?).filter(|places| !places.is_empty())
}

/// Case tells columns apart only where it must.
fn only_one(name: &str, headed: &[usize], heading: &Heading) -> Result<usize> {
    let exact = headed.iter().filter(|&&column| heading.names(column).contains(name));
    headed.iter().exactly_one().ok().or(exact.exactly_one().ok()).copied().ok_or_else(|| {
        let places = headed.iter().take(10).map(|column| column + 1).join(" and ");
        Error::options(format!("--columns has {name}, which heads columns {places}"))
    })
}
