file(GLOB_RECURSE cli_sources CONFIGURE_DEPENDS *.c)
add_executable(tensorweir_cli ${cli_sources})
target_include_directories(tensorweir_cli PRIVATE . ../include ../src ${JANSSON_INCLUDE_DIR})
target_compile_options(tensorweir_cli PRIVATE ${TW_WARNINGS})
set_target_properties(tensorweir_cli PROPERTIES OUTPUT_NAME tensorweir)

# pip decides where a wheel's scripts go, so there the command cannot find the wheel's libraries.
# auditwheel would hide it behind a Python script, which changes the signals that `run` hands on.
if(TW_PORTABLE)
  find_library(JANSSON_ARCHIVE libjansson.a REQUIRED)
  find_library(PCRE2_ARCHIVE libpcre2-8.a REQUIRED)
  set(cli_libraries $<TARGET_OBJECTS:tensorweir_objects> ${JANSSON_ARCHIVE} ${PCRE2_ARCHIVE})
elseif(SKBUILD)
  set(cli_libraries tensorweir_objects)
else()
  # `run` uses the library's reader of /proc, which is not exported.
  set(proc_reader "$<FILTER:$<TARGET_OBJECTS:tensorweir_objects>,INCLUDE,/(procfs|error|os)[.]c[.]o>")
  target_sources(tensorweir_cli PRIVATE ${proc_reader})
  set(cli_libraries tensorweir ${JANSSON_LIBRARY})
endif()
target_link_libraries(tensorweir_cli PRIVATE ${cli_libraries} Threads::Threads ${CMAKE_DL_LIBS} m)
