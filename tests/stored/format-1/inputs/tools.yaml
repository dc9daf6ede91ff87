list_files: list_files
read_file: {name: view, arguments: {path: "${path}", lines: 100}}
delete_file: {name: delete_file}
