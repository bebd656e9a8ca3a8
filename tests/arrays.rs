//! Arrays to and from `ndarray`, through the public API.

use quantize::ndarray::{Array2, Array4, ShapeBuilder, array, s};
use quantize::{Array, Binding, Data, ErrorKind, Job, Kernels, Model, Outputs};

fn classify(images: impl Into<Array>) -> Outputs {
    let mut data = Data::new();
    data.add_array(Binding::Auto, images);
    Job::new(Model::open("testdata/fashion.pb").unwrap()).data(data).run(Kernels::Reference).unwrap()
}

#[test]
fn elements_come_in_the_order_of_their_indices() {
    let rows = array![[1_i16, 2, 3], [4, 5, 6]];
    assert_eq!(Array::from(&rows).to_f32(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]);
    assert_eq!(Array::from(rows.t()).to_f32(), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
    assert_eq!(Array::from(rows.slice(s![..;-1, ..;2])).to_f32(), [4.0, 6.0, 1.0, 3.0]);
    assert_eq!(Array::from(array![true, false]).view::<bool>().unwrap(), array![true, false].into_dyn());
    assert_eq!(Array::from(Array2::<f64>::zeros((0, 3))).view::<f64>().unwrap().shape(), [0, 3]);
}

#[test]
fn any_layout_and_type_gives_the_same_outputs() {
    let pixel = |(sample, row, column, _): (usize, usize, usize, usize)| ((sample + row * column) % 8) as f32 / 8.0;
    let plain = Array4::from_shape_fn((2, 28, 28, 1), pixel);
    let doubles_by_column = Array4::from_shape_fn((2, 28, 28, 1).f(), |place| f64::from(pixel(place)));
    let bytes = Array::from_f32(plain.shape(), plain.as_slice().unwrap()).unwrap();
    assert_eq!(classify(&plain).arrays, classify(bytes).arrays);
    assert_eq!(classify(&plain).arrays, classify(doubles_by_column).arrays);
}

#[test]
fn an_output_is_viewed_in_place_and_only_as_its_own_type() {
    let outputs = classify(Array4::<f32>::zeros((2, 28, 28, 1)));
    let view = outputs.view::<f32>("probabilities").unwrap();
    assert_eq!((view.shape(), view.as_ptr().cast()), (&[2, 10][..], outputs.arrays[0].1.bytes().as_ptr()));
    assert_eq!(outputs.view::<i32>("probabilities").unwrap_err().kind(), ErrorKind::Data);
    assert!(outputs.view::<f32>("probability").unwrap_err().to_string().contains("did you mean probabilities?"));
}

#[test]
fn bytes_at_any_address_can_be_viewed() {
    static BYTES: [u8; 12] = [1; 12];
    for start in 0..4 {
        let array = Array::new("uint32", &[2], &BYTES[start..start + 8]).unwrap();
        assert_eq!(array.view::<u32>().unwrap(), array![0x0101_0101, 0x0101_0101].into_dyn());
    }
}
