//! What an app must feed and will get, in words.

use itertools::Itertools;

use crate::error::counted;
use crate::{Pixels, Port};

impl Port {
    pub(super) fn grid(&self) -> Option<String> {
        self.scale.zip(self.zero_point).map(|(scale, zero)| format!("scale {scale}, zero point {zero}"))
    }

    /// Empty if nothing is known of it.
    pub(super) fn meaning(&self) -> String {
        let role = self.role.as_deref().map(|role| match role {
            "masks" => "scores of each pixel's classes",
            "classes" => "each box's class",
            "scores" => "each box's score",
            "count" => "the number of boxes",
            other => other,
        });
        [self.pixels.as_ref().map(|pixels| self.describe_pixels(pixels)), role.map(str::to_owned), self.classes()]
            .into_iter()
            .flatten()
            .join("; ")
    }

    fn describe_pixels(&self, Pixels { channels_first, colours, mean, std }: &Pixels) -> String {
        let listed = |values: &[f32]| if let [only] = values { only.to_string() } else { format!("{values:?}") };
        let layout = if *channels_first { "channels first" } else { "channels last" };
        let is_unscaled = mean.iter().all(|&mean| mean == 0.0) && std.iter().all(|&std| std == 1.0);
        // Metadata gives a normalization for a uint8 input too, which apps pass over.
        let is_plain = self.dtype == "uint8" && self.scale.is_none();
        let scaling = if is_unscaled || is_plain {
            "pixels in 0..255".to_owned()
        } else {
            format!("(pixel − {}) / {}", listed(mean), listed(std))
        };
        format!("{colours}, {layout}, {scaling}")
    }

    fn classes(&self) -> Option<String> {
        const SHOWN: usize = 3;
        let (count, more) = (self.class_names.len(), if self.class_names.len() > SHOWN { ", …" } else { "" });
        (count > 0).then(|| {
            format!("{}: {}{more}", counted(count, "class name"), self.class_names.iter().take(SHOWN).join(", "))
        })
    }
}
