//! How a kernel slides over an image.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Padding {
    Same,
    Valid,
}

/// Pairs are `[height, width]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    pub stride: [usize; 2],
    pub dilation: [usize; 2],
    pub padding: Padding,
}

impl Window {
    /// An undilated window.
    pub fn new(stride: [usize; 2], padding: Padding) -> Self {
        Self { stride, dilation: [1, 1], padding }
    }

    /// How many pixels the dilated `kernel` spans.
    pub fn span(&self, kernel: [usize; 2]) -> [usize; 2] {
        [0, 1].map(|axis| (kernel[axis] - 1) * self.dilation[axis] + 1)
    }

    /// The size of the result; 0 along an axis where the kernel does not fit.
    pub fn output(&self, image: [usize; 2], kernel: [usize; 2]) -> [usize; 2] {
        let span = self.span(kernel);
        [0, 1].map(|axis| match self.padding {
            Padding::Same => image[axis].div_ceil(self.stride[axis]),
            Padding::Valid => (image[axis] + 1).saturating_sub(span[axis]).div_ceil(self.stride[axis]),
        })
    }

    /// The implicit padding before and after each axis.
    pub fn amounts(&self, image: [usize; 2], kernel: [usize; 2]) -> [[usize; 2]; 2] {
        let (span, output) = (self.span(kernel), self.output(image, kernel));
        [0, 1].map(|axis| {
            let total = match self.padding {
                Padding::Same => {
                    (output[axis].saturating_sub(1) * self.stride[axis] + span[axis]).saturating_sub(image[axis])
                }
                Padding::Valid => 0,
            };
            [total / 2, total - total / 2]
        })
    }
}
