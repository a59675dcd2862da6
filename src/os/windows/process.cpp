#include "os/process.hpp"

#include <io.h>

#include <array>
#include <atomic>

#include "os/folders.hpp"
#include "os/script.hpp"
#include "os/windows/system.hpp"

// It needs windows.h before it.
#include <shellapi.h>

namespace nybble::os {
namespace {

std::atomic<bool> has_been_interrupted = false;

BOOL WINAPI remember_interruption(DWORD event) {
  has_been_interrupted = true;
  // When its console closes, a process ends as soon as this returns. Until then it has seconds to clean up.
  if (event == CTRL_CLOSE_EVENT) Sleep(INFINITE);
  return TRUE;
}

HANDLE handle_of(std::FILE* stream) { return reinterpret_cast<HANDLE>(_get_osfhandle(_fileno(stream))); }

bool is_console(HANDLE handle) {
  DWORD mode = 0;
  return GetConsoleMode(handle, &mode);
}

std::wstring widened(std::string_view utf8) {
  std::wstring wide(utf8.size(), L'\0');
  const int size = static_cast<int>(utf8.size());
  wide.resize(MultiByteToWideChar(CP_UTF8, 0, utf8.data(), size, wide.data(), size));
  return wide;
}

/// As a program's runtime will read it back. Backslashes are special only before a quote.
std::wstring in_quotes(std::wstring_view argument) {
  std::wstring result = L"\"";
  size_t backslashes = 0;
  for (const wchar_t character : argument) {
    if (character == L'"') result.append(backslashes + 1, L'\\');
    backslashes = character == L'\\' ? backslashes + 1 : 0;
    result += character;
  }
  return result.append(backslashes, L'\\') + L'"';
}

/// Windows does not read a script's first line itself.
fs::path program_for(const fs::path& script) {
  std::string interpreter = interpreter_of(script);
  if (interpreter.empty()) fail_in(script, "cannot run it: its first line names no interpreter");
  std::erase(interpreter, '"');
  return fs::path(widened(interpreter)).make_preferred();
}

/// A group whose processes end when this one does, even if it is killed.
Handle new_job(const fs::path& program) {
  Handle job(CreateJobObjectW(nullptr, nullptr));
  JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits{};
  limits.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE;
  check(job && SetInformationJobObject(job.get(), JobObjectExtendedLimitInformation, &limits, sizeof limits),
        program, "run it");
  return job;
}

Handle start(const fs::path& script, const std::string& argument, HANDLE output, HANDLE job) {
  const fs::path interpreter = program_for(script);
  std::wstring line = in_quotes(interpreter.native()) + L' ' + in_quotes(script.native()) + L' ' +
                      in_quotes(widened(argument));
  STARTUPINFOW streams{.cb = sizeof streams,
                       .dwFlags = STARTF_USESTDHANDLES,
                       .hStdInput = handle_of(stdin),
                       .hStdOutput = output,
                       .hStdError = handle_of(stderr)};
  for (const HANDLE stream : {streams.hStdInput, output, streams.hStdError})
    SetHandleInformation(stream, HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT);
  PROCESS_INFORMATION child{};
  check(CreateProcessW(interpreter.c_str(), line.data(), nullptr, nullptr, TRUE, CREATE_SUSPENDED, nullptr,
                       nullptr, &streams, &child),
        interpreter, "run it");
  const Handle thread(child.hThread);
  AssignProcessToJobObject(job, child.hProcess);
  ResumeThread(thread.get());
  return Handle(child.hProcess);
}

}  // namespace

std::int64_t process_id() { return GetCurrentProcessId(); }

// Those that `main` gets are in the system's code page, which lacks most characters.
std::vector<std::string> arguments(int /*argc*/, char** /*argv*/) {
  int count = 0;
  wchar_t** words = CommandLineToArgvW(GetCommandLineW(), &count);
  const Allocated owner(words);
  std::vector<std::string> result;
  for (int index = 1; index < count; ++index) {
    const std::u8string utf8 = fs::path(words[index]).u8string();
    result.emplace_back(utf8.begin(), utf8.end());
  }
  return result;
}

bool print(std::FILE* stream, std::string_view utf8) {
  const HANDLE handle = handle_of(stream);
  DWORD count = 0;
  if (!is_console(handle)) return WriteFile(handle, utf8.data(), utf8.size(), &count, nullptr);
  // A console reads bytes in its own code page, but UTF-16 as it is.
  const std::wstring wide = widened(utf8);
  return WriteConsoleW(handle, wide.data(), wide.size(), &count, nullptr);
}

bool standard_error_is_terminal() { return is_console(handle_of(stderr)); }

fs::path own_program() {
  return resolved(
      filled_by([](wchar_t* buffer, DWORD size) { return GetModuleFileNameW(nullptr, buffer, size); }));
}

// The script shares the console, so Ctrl-C reaches it without help.
std::optional<std::string> output_of(const fs::path& program, const std::string& argument) {
  HANDLE reading = nullptr;
  HANDLE writing = nullptr;
  check(CreatePipe(&reading, &writing, nullptr, 0), program, "run it");
  const Handle ours(reading);
  Handle theirs(writing);
  const Handle job = new_job(program);
  const Handle child = start(program, argument, writing, job.get());
  theirs.reset();

  std::string output;
  std::array<char, 4096> piece{};
  for (DWORD count = 0; ReadFile(reading, piece.data(), piece.size(), &count, nullptr);)
    output.append(piece.data(), count);
  DWORD status = 0;
  check(
      WaitForSingleObject(child.get(), INFINITE) == WAIT_OBJECT_0 && GetExitCodeProcess(child.get(), &status),
      program, "wait for it");
  return status == 0 ? std::optional(output) : std::nullopt;
}

DeferredInterruptions::DeferredInterruptions() { SetConsoleCtrlHandler(remember_interruption, TRUE); }

DeferredInterruptions::~DeferredInterruptions() { SetConsoleCtrlHandler(remember_interruption, FALSE); }

bool was_interrupted() { return has_been_interrupted; }

void obey_interruption() {
  if (was_interrupted()) ExitProcess(STATUS_CONTROL_C_EXIT);
}

// Windows has no such limit.
void survive_file_size_limit() {}

}  // namespace nybble::os
