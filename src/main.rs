fn main() -> std::process::ExitCode {
    quantize::command_line(std::env::args_os()).into()
}
