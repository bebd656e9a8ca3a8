//! Shortens the path of a source file to what may be shipped: the part within its package or project.
//!
//! A path is text from another machine, so it is split at both kinds of slash and never looked up.

/// Python installs packages under these.
const PACKAGE_ROOTS: [&str; 2] = ["site-packages", "dist-packages"];

/// Each folder in one of these is named after a person.
const HOME_ROOTS: [&str; 3] = ["home", "homes", "users"];

/// A script that lies less deep, as in `/home/name` or `/tmp`, marks no project.
const LEAST_PROJECT_DEPTH: usize = 3;

/// Where a framework's own code lies, however it was installed.
pub(crate) const FRAMEWORKS: [&str; 7] =
    ["/tensorflow/python/", "/keras/src/", "/tf_keras/src/", "/torch/nn/", "/torch/_", "/torch/fx/", "/torch/export/"];

/// `path` relative to its installed package, or to the folder of one of its `callers`, from which Python imports.
/// Where neither is known, it is the file's name alone.
pub(crate) fn shortened<'a>(path: &str, callers: impl Iterator<Item = &'a str>) -> String {
    let path = path.replace('\\', "/");
    let parts = split(&path);
    let mut starts = vec![0];
    starts.extend(after_package_root(&parts));
    starts.extend(framework_start(&path));
    starts.extend(callers.filter_map(|caller| after_project_root(&parts, caller)));
    let start = starts.into_iter().filter(|&start| is_module_path(&parts[start..])).min();
    parts[start.unwrap_or(parts.len() - 1)..].join("/")
}

/// Never empty. An absolute path starts with an empty part, or with its drive.
fn split(path: &str) -> Vec<&str> {
    path.trim_start_matches("./").split('/').collect()
}

fn after_package_root(parts: &[&str]) -> Option<usize> {
    parts.iter().rposition(|part| PACKAGE_ROOTS.contains(part)).map(|root| root + 1)
}

fn framework_start(path: &str) -> Option<usize> {
    let start = FRAMEWORKS.iter().filter_map(|framework| path.rfind(framework)).max()?;
    Some(split(&path[..start]).len())
}

fn after_project_root(parts: &[&str], caller: &str) -> Option<usize> {
    let caller = caller.replace('\\', "/");
    let caller = split(&caller);
    let (_, root) = caller.split_last()?;
    let is_project = root.len() > LEAST_PROJECT_DEPTH && !root[root.len() - 2..].iter().any(|part| is_home_root(part));
    (is_project && parts.starts_with(root)).then_some(root.len())
}

/// Whether all its folders could be Python packages, and none holds people's homes.
fn is_module_path(parts: &[&str]) -> bool {
    let Some((_, folders)) = parts.split_last() else { return false };
    folders.iter().all(|folder| is_identifier(folder) && !is_home_root(folder))
}

fn is_identifier(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || letter == '_')
}

fn is_home_root(folder: &str) -> bool {
    HOME_ROOTS.iter().any(|root| folder.eq_ignore_ascii_case(root))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_part_within_a_package_or_project_is_left() {
        let cases = [
            ("/home/ada/secret/net.py", "", "net.py"),
            ("/home/ada/secret/models/net.py", "/home/ada/secret/train.py", "models/net.py"),
            ("/home/ada/secret/net.py", "/home/ada/train.py", "net.py"),
            ("/mnt/c/Users/ada/secret/net.py", "/mnt/c/Users/ada/train.py", "net.py"),
            (r"C:\Users\Ada L\secret\models\net.py", r"C:\Users\Ada L\secret\train.py", "models/net.py"),
            (r"C:\Users\ada\env\Lib\site-packages\timm\models\resnet.py", "", "timm/models/resnet.py"),
            (r"\\server\ada\net.py", "", "net.py"),
            ("/usr/lib/python3/dist-packages/timm/layers.py", "", "timm/layers.py"),
            ("/home/ada/app/venv/lib/site-packages/timm/layers.py", "/home/ada/app/train.py", "timm/layers.py"),
            ("/home/ada/src/pytorch/torch/nn/functional.py", "", "torch/nn/functional.py"),
            ("/tmp/ipykernel_ada/1234.py", "", "1234.py"),
            ("<ipython-input-3-9f2c>", "", "<ipython-input-3-9f2c>"),
            ("<eval_with_key>.0 from /home/ada/net.py", "", "net.py"),
            ("../../ada/net.py", "", "net.py"),
            ("~/secret/net.py", "", "net.py"),
            ("home/ada/net.py", "", "net.py"),
            ("./models/net.py", "", "models/net.py"),
            ("/opt/site-packages", "", "site-packages"),
            ("", "", ""),
        ];
        for (path, caller, short) in cases {
            assert_eq!(shortened(path, [caller].into_iter()), short);
            assert_eq!(shortened(short, std::iter::empty()), short);
        }
    }
}
